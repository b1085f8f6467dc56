"""Emulates two GPUs in host memory. torch allocates real CUDA tensors, and our CUDA source runs on the host.

See "CUDA without a GPU" in docs/development.md. This file must not import torch, which has to be loaded after `start`.
"""

import ctypes
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from tests.cuda_emulator import host_compiler
from tests.cuda_emulator.import_hooks import register_import_hook

library = None
"""The shared library that emulates the CUDA driver and runtime, or None before `start`."""


def is_running():
    return library is not None


def get_unavailable_reason():
    """Returns the reason why the emulator cannot start in this process, or None."""
    if sys.platform != "linux":
        return "the emulator needs Linux"
    if not runpy.run_path(str(Path(importlib.util.find_spec("torch").origin).with_name("version.py")))["cuda"]:
        return "the emulator needs a CUDA build of torch"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return "a CUDA driver is installed, and one process cannot load the emulator beside it"


def start():
    global library
    if "torch" in sys.modules:
        raise RuntimeError("torch was imported before the emulator; run this with `python -m tests.cuda_emulator`")
    # With RTLD_GLOBAL, its symbols override libcudart's in every library that is loaded later.
    library = ctypes.CDLL(host_compiler.build_emulator_library(), ctypes.RTLD_GLOBAL)
    register_import_hook("torch", _patch_torch)
    register_import_hook("mta.backends.cuda.runtime", _replace_compiler)
    register_import_hook("fused_optim.matrix.symmetric", _disable_triton)


def get_child_environment():
    """Returns the variables that start the emulator in a child process, through startup/sitecustomize.py."""
    directories = [str(host_compiler.PACKAGE_DIRECTORY / "startup"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, directories))}


def _patch_torch(torch):
    from tests.cuda_emulator import collectives, operators

    collectives.replace_nccl()
    # Deferred, because it is slow and many processes never initialize CUDA.
    torch.cuda._lazy_call(operators.replace_cuda_kernels)


def _replace_compiler(_):
    """Patches `compile_kernel` in the modules that import it. The machine code tests still need the original."""
    for name, module in list(sys.modules.items()):
        if name.startswith("mta.") and name != "mta.backends.cuda.compiler" and hasattr(module, "compile_kernel"):
            module.compile_kernel = host_compiler.compile_kernel_for_host


def _disable_triton(module):
    """The emulated GPUs report sm_90, but cannot run Triton's machine code."""
    module._supports_triton = lambda device: False
