"""What can be compiled: ONNX, Relax and exported PyTorch programs."""
