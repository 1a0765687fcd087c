"""Translate each node of the normal form into fused operators of one stage, or refuse it."""
