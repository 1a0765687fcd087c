"""Fused operators and everything that runs them: kernels, lowering, plans, the provider."""
