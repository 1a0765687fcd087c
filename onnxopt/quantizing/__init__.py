"""From a float model to an int8 one, with ONNX Runtime's own quantizer."""
