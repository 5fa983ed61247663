"""Graph neural networks: encoders that compute a node's vector from its neighbourhood.

Shape suffixes: N nodes, S sources and U targets of a layer, M messages between them, H attention heads,
D columns of a vector, F features, K classes.
"""
