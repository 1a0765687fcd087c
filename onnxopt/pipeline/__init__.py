"""A model's way through the compiler."""
