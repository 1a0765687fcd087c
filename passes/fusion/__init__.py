"""Passes that merge a region's operators into fewer kernels."""
