"""What a user's training loop is given: batches, data parallelism, offload, checkpoints and logs."""
