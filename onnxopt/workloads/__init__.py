"""Read case specs, build each case into a model, run it, and report."""
