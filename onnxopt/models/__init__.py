"""Reading, checking, indexing and writing model files."""
