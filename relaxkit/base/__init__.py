"""What every layer uses. Importing any of it leaves TVM's compiler and onnx unloaded, but for `target`."""
