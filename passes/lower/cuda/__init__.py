"""Lowerings for NVIDIA GPUs."""

from relaxkit.passes.lower.cuda.schedule import ScheduleForCUDA

__all__ = ["ScheduleForCUDA"]
