"""The algorithms, on tensors and a group of ranks."""
