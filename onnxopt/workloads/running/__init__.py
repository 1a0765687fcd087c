"""Check and time cases, each in a worker process."""
