"""What the tuner and the benchmark share: problems by their shapes, and timing."""
