"""From a plan's kernels to Triton functions, and from those to GPU code."""
