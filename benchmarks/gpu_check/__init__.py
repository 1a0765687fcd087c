"""What `scripts/gpu-check` runs: every check and measurement that needs a GPU, as separate jobs."""
