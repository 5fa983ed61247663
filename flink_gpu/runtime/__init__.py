"""Devices, memory, batches, the block store and collectives."""
