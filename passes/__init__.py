"""Graph passes, one to a file. They know nothing of Triton or CUDA."""
