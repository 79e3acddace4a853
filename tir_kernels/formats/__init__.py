"""The formats in which a CPU's products hold their weights. Each is one class, in one file."""
