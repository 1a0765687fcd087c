"""Check an optimized model against the stock runtime. `docs/validation.md` is the manual.

The reference is ONNX Runtime on the original graph. No pass and no kernel has a part in it.
"""
