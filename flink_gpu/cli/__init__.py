"""The flink-gpu command."""
