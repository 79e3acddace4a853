raise ImportError("hidden from this test: TVM imports PyTorch wherever it finds it, which takes seconds")
