"""A Flink cluster on this machine, and the configuration that it shares with the Docker image."""
