"""Kernels for NVIDIA GPUs from sm_80 on. Each spells out its own blocks, threads and barriers."""
