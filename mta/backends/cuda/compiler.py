"""Compiles a generated body and the shipped headers with NVRTC."""

from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from mta import _C

HEADERS = Path(_C.__file__).with_name("kernels")
KERNEL_NAME = b"multi_tensor_apply"


def _unwrap_result(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]


def _read_output(program: Any, get_size: Any, get_contents: Any) -> bytes:
    contents = bytearray(_unwrap_result(get_size(program)))
    _unwrap_result(get_contents(program, contents))
    return bytes(contents)


def _compile_source(source: str, options: list[str], emits_cubin: bool) -> bytes:
    program = _unwrap_result(nvrtc.nvrtcCreateProgram(source.encode(), b"multi_tensor_apply.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {source.splitlines()[-1]} ({status.name}):\n{log}")
        if emits_cubin:
            return _read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return _read_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def compile_kernel(source: str, flushes_subnormals: bool, architecture: int, resident_blocks: int) -> bytes:
    """Returns a cubin for `architecture`, such as 90, or PTX for the driver to compile if NVRTC is older than the GPU.

    Register usage is limited so that `resident_blocks` blocks fit on a multiprocessor, unless that causes spills.
    """
    supported = [arch for arch in _unwrap_result(nvrtc.nvrtcGetSupportedArchs()) if 70 <= arch <= architecture]
    if not supported:
        raise RuntimeError(f"compute capability {architecture / 10} is too old for these kernels or for NVRTC")
    emits_cubin = architecture in supported
    options = [
        f"--gpu-architecture={'sm' if emits_cubin else 'compute'}_{max(supported)}",
        f"--include-path={HEADERS}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",
        # Accurate to 2 ulp, with half the instructions.
        "--prec-div=false",
        "--prec-sqrt=false",
        f"--ftz={'true' if flushes_subnormals else 'false'}",
    ]
    # A spill must fail the compilation. A warning would be lost whenever NVRTC finds the kernel in its own cache.
    spill_options = ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"]
    for blocks in range(resident_blocks, 1, -1):
        try:
            return _compile_source(source, [*options, f"-DMTA_RESIDENT_BLOCKS={blocks}", *spill_options], emits_cubin)
        except RuntimeError as error:
            if "spilled" not in str(error):
                raise
    return _compile_source(source, options, emits_cubin)
