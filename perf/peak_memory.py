"""Reads the memory use of this process: allocated memory on a GPU, and resident memory on the CPU."""

import ctypes
import re
from pathlib import Path

import torch


def _read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def reset_peak_memory(device: str) -> int:
    """Releases cached memory, resets the peak, and returns the bytes in use."""
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise glibc would reuse freed memory without raising the peak.
        Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
        return _read_status_bytes("VmRSS")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def get_peak_memory(device: str) -> int:
    """The maximum bytes in use since `reset_peak_memory`."""
    return _read_status_bytes("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
