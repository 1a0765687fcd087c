"""The record of each kernel. Its source has the same name, in `kernels/`."""
