"""TVMScript kernels and their schedules."""
