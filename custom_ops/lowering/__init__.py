"""From a region of fused operators to a plan: layouts, packed weights, kernels, tiles, memory."""
