"""What runs a plan from Python."""
