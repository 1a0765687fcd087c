"""Triton kernels. Only the compiler and interpreter workers import them."""
