"""Readers of sub-graphs. A fusion and its lowerings on every device share one."""
