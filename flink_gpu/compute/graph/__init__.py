"""Graph analytics on the edge blocks of a gang."""
