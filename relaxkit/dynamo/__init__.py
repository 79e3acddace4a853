"""The parts of the `torch.compile` backend, whose entry point is `relaxkit.torch_backend`."""
