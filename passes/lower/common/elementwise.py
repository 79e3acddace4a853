"""What stands around an elementwise operator that TVM cannot fuse with anything."""

BOUNDARIES = ("input", "constant", "function", "call_tir", "alias", "tuple", "getitem")
