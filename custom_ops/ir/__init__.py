"""What the passes hand to the lowering, and the plans that it makes."""
