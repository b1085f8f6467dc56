"""Splits programs into passes. A pass reads only the reductions that earlier passes have completed."""

from mta.scheduling.bodies import KernelBody
from mta.scheduling.schedule import Pass, Schedule, build_schedule

__all__ = ["KernelBody", "Pass", "Schedule", "build_schedule"]
