"""Passes that bring every producer's spelling into one form."""
