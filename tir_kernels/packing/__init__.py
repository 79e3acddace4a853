"""Weight transforms that are kernels. They run on the CPU that compiles, whatever the model's target."""
