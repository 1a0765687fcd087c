"""Check an optimized model against the stock runtime. `docs/validation.md` is the manual.

Nothing here imports a pass or a kernel: the reference is ONNX Runtime on the original graph.
"""
