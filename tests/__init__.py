"""The tests. As a regular package, no stray top-level `tests` of a wheel can hide them."""
