"""Provides real GPUs, or else emulated ones. This module must be imported before torch."""

import contextlib
from unittest import mock

import pytest

from tests import cuda_emulator

# Under `python -m tests.cuda_emulator`, every test sees the GPUs, as it would on a machine that has them.
_hides_gpus_by_default = False
_unavailable_reason = None
if not cuda_emulator.is_running() and not (_unavailable_reason := cuda_emulator.get_unavailable_reason()):
    cuda_emulator.start()
    _hides_gpus_by_default = True

import torch  # noqa: E402

requires_emulator = pytest.mark.skipif(
    not cuda_emulator.is_running(), reason=f"needs the CUDA emulator, but {_unavailable_reason}"
)
requires_real_gpu = pytest.mark.skipif(
    cuda_emulator.is_running() or not torch.cuda.is_available(), reason="needs the speed or the memory of a real GPU"
)

_get_device_count = getattr(torch._C, "_cuda_getDeviceCount", None)
if _hides_gpus_by_default:
    # Otherwise trainers and other libraries would select CUDA in CPU tests.
    torch._C._cuda_getDeviceCount = lambda: 0


@contextlib.contextmanager
def make_visible():
    """Makes the GPUs visible to torch.cuda in this block, or skips the test if there are none."""
    if not _hides_gpus_by_default:
        if not torch.cuda.is_available():
            pytest.skip(f"there is no GPU, and {_unavailable_reason}")
        yield
        return
    with (
        mock.patch.object(torch._C, "_cuda_getDeviceCount", _get_device_count),
        mock.patch.object(torch.cuda, "_cached_device_count", None),
    ):
        torch.cuda.manual_seed_all(0)
        yield
        torch.cuda.synchronize()
