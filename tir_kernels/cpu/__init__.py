"""Kernels and schedules for x86-64 and aarch64 CPUs."""
