"""Run int8 ONNX models on NVIDIA GPUs inside ONNX Runtime, exactly and fast."""
