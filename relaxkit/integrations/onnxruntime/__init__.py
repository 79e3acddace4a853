"""ONNX Runtime's `InferenceSession`."""
