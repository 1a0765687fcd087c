"""Choose kernels and tiles by measuring them."""
