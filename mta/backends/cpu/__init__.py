"""Compiles kernel bodies for the CPU with the LLVM that llvmlite bundles, so no system compiler is needed."""

from functools import partial
from typing import Any

import torch

from mta import _C
from mta.backends.cpu.codegen import LOOP_FUNCTION, SCALAR_FUNCTION, Target, generate_module
from mta.caching import COMPILER_LOCK, cache_once
from mta.scheduling import KernelBody

# These match the flags with which setup.py builds the kernel template for each instruction set.
_FEATURES = {"baseline": "", "avx2": "+avx2,+fma", "avx512": "+avx512f,+avx512bw,+avx512dq,+avx512vl,+fma"}


@cache_once
def _load_llvm() -> Any:
    import llvmlite.binding as llvm  # The import takes 50 ms, which a GPU-only program avoids.

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@cache_once
def _create_engine(source: str, instruction_set: str) -> Any:
    """The engine owns the machine code, and the cache never evicts it."""
    llvm = _load_llvm()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(features=_FEATURES[instruction_set], opt=2, jit=True)
    module = llvm.parse_assembly(source)
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def _compile_body(body: KernelBody, instruction_set: str, lane_count: int) -> tuple[int, int]:
    with COMPILER_LOCK:  # llvmlite holds its own lock in each call, which a forked child must not inherit.
        has_fma = instruction_set != "baseline" or _load_llvm().get_process_triple().startswith(("aarch64", "arm64"))
        engine = _create_engine(generate_module(body, Target(lane_count, has_fma)), instruction_set)
        loop_address = engine.get_function_address(LOOP_FUNCTION) if body.is_loop else 0
        return engine.get_function_address(SCALAR_FUNCTION), loop_address


def create_backend() -> _C.Backend:
    """Returns a backend that uses torch's thread count."""
    return _C.create_cpu_backend(
        partial(torch.empty, dtype=torch.float64, device="cpu"), _compile_body, torch.get_num_threads
    )
