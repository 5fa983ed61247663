"""Dense and sparse linear algebra on the row blocks of a gang."""
