"""Turn files into cases. Nothing here allocates a tensor or evaluates text as Python."""
