"""Time an optimized model beside its rivals."""
