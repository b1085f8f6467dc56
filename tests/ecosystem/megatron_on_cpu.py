"""Runs megatron-core, which hard-codes CUDA, on the CPU. None of these patches affects its optimizers."""

import contextlib
import multiprocessing

import torch
from torch.overrides import TorchFunctionMode


class _CudaToCpuMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs | ({"device": "cpu"} if "cuda" in str(kwargs.get("device")) else {}))


@contextlib.contextmanager
def redirect_cuda_to_cpu():
    """Use it in a separate process, after importing Megatron. The patches to torch are not reverted."""
    from megatron.core.tensor_parallel import random

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_stream = torch.cpu.current_stream
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    # These two only save time: Megatron compiles its activations, and spawns a process to write checkpoints.
    torch.compiler.set_stance("force_eager")
    torch.multiprocessing.get_context = lambda _: multiprocessing.get_context("fork")
    try:
        with _CudaToCpuMode():
            yield
    finally:
        for child in multiprocessing.active_children():
            child.terminate()
