"""Graph embeddings on tensors: training, evaluation and the model's files.

Shape suffixes: E entities, R relations (2R rows with their inverses), D columns of a vector, T edges,
C chunks of a batch, Q queries of a chunk (its edges, then their reverses), N negatives of a chunk.
"""
