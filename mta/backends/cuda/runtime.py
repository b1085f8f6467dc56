"""Loads kernels through the driver API, and passes the extension the functions that launch them."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from mta import _C
from mta.backends.cuda.codegen import generate_source
from mta.backends.cuda.compiler import KERNEL_NAME, compile_kernel
from mta.scheduling import KernelBody


class Tuning(NamedTuple):
    """Launch parameters that are chosen by benchmarking. `python -m perf --tune` compares them with alternatives."""

    chunk_size: int = 8192
    """Elements per block."""
    resident_blocks: int = 3
    """The target number of blocks per multiprocessor. More blocks leave each thread fewer registers."""

    def get_resident_blocks(self, body: KernelBody | None) -> int:
        """Many operands need many registers, and an attempt with too few would waste a compilation."""
        count = len(body.operands) if body else 0
        return min(self.resident_blocks, 1 if count > 8 else 2 if count > 5 else self.resident_blocks)


def _check_status(status: int) -> None:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {driver.CUresult(status).name}")


def _unwrap_result(result: tuple[Any, ...]) -> Any:
    _check_status(result[0])
    return result[-1]


def _get_proc_address(function: bytes) -> int:
    """Returns the version of a driver function with the CUDA 12.0 signature, which the extension calls."""
    return int(_unwrap_result(driver.cuGetProcAddress(function, 12000, 0)[:2]))


def create_backend(device_index: int, tuning: Tuning) -> _C.Backend:
    """Returns a backend that launches on one GPU, on torch's current stream."""
    _unwrap_result(driver.cuInit(0))
    # torch uses the primary context too.
    context = _unwrap_result(driver.cuDevicePrimaryCtxRetain(_unwrap_result(driver.cuDeviceGet(device_index))))

    @cache
    def load_function(image: bytes) -> int:
        _unwrap_result(driver.cuCtxPushCurrent(context))
        try:
            module = _unwrap_result(driver.cuModuleLoadData(image))
            return int(_unwrap_result(driver.cuModuleGetFunction(module, KERNEL_NAME)))
        finally:
            driver.cuCtxPopCurrent()

    def load_kernel(body: KernelBody | None, instantiation: str, unscales: bool, flushes_subnormals: bool) -> int:
        major, minor = torch.cuda.get_device_capability(device_index)
        source, blocks = generate_source(body, instantiation, unscales), tuning.get_resident_blocks(body)
        return load_function(compile_kernel(source, flushes_subnormals, 10 * major + minor, blocks))

    allocate = partial(torch.empty, dtype=torch.float64, device=torch.device("cuda", device_index))
    # torch.cuda.current_stream takes longer than a launch.
    current_stream = partial(torch._C._cuda_getCurrentRawStream, device_index)
    push, pop, launch = map(_get_proc_address, (b"cuCtxPushCurrent", b"cuCtxPopCurrent", b"cuLaunchKernel"))
    table_bytes = 32764 if _unwrap_result(driver.cuDriverGetVersion()) >= 12010 else 4096
    return _C.create_cuda_backend(
        allocate,
        load_kernel,
        _check_status,
        current_stream,
        push,
        pop,
        launch,
        int(context),
        table_bytes,
        tuning.chunk_size,
    )
