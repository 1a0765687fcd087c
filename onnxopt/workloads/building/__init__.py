"""Turn cases into ONNX models and their data."""
