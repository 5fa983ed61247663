"""Graphs that are cut into partitions of entities and buckets of edges, to fit a memory budget or a gang.

Bucket (i, j) holds the edges from partition i to partition j. P is the number of partitions.
"""
