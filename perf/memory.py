"""Peak memory and time of whole training iterations: `python -m perf.memory`. Each setup runs in its own process."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import fused_optim as fo
from perf.peak_memory import get_peak_memory, reset_peak_memory

_TOKEN_COUNT = 8
"""Small enough that the memory of the activations is negligible."""
_NO_MALLOC_CACHE_ENV = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
"""glibc then unmaps a freed tensor at once, so that resident memory equals allocated memory."""


class Setup(NamedTuple):
    """The dtype of a model, and its optimizer."""

    dtype: torch.dtype
    create_optimizer: Callable[[Iterable[nn.Parameter]], Any]
    in_backward: bool = False


_OUR_SETUPS = {
    "fp32": Setup(torch.float32, fo.FusedAdamW),
    "bf16, masters": Setup(torch.bfloat16, fo.FusedAdamW),
    "bf16, masters, int8": Setup(torch.bfloat16, partial(fo.FusedAdamW, state_format="int8")),
    "bf16, stochastic, int8": Setup(
        torch.bfloat16, partial(fo.FusedAdamW, state_format="int8", stochastic_rounding=True)
    ),
    "bf16, stochastic, int4": Setup(
        torch.bfloat16, partial(fo.FusedAdamW, state_format="int4", stochastic_rounding=True)
    ),
}
SETUPS = {
    "torch fused, fp32": Setup(torch.float32, partial(torch.optim.AdamW, fused=True)),
    "torch fused, bf16": Setup(torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    **{
        f"ours, {name}{', in backward' * in_backward}": setup._replace(in_backward=in_backward)
        for name, setup in _OUR_SETUPS.items()
        for in_backward in (False, True)
    },
}


def _train(setup: Setup, width: int, blocks: int, device: str, iterations: int) -> tuple[int, float]:
    """Returns the number of parameters, and the seconds of the fastest iteration."""
    linear = partial(nn.Linear, device=device, dtype=setup.dtype)
    model = nn.ModuleList(
        nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width)) for _ in range(blocks)
    )
    optimizer, seconds = setup.create_optimizer(model.parameters()), []
    if setup.in_backward:
        optimizer.step_in_backward()
    for _ in range(iterations):
        start, x = time.perf_counter(), torch.randn(_TOKEN_COUNT, width, device=device, dtype=setup.dtype)
        for block in model:
            x = x + block(x)
        x.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return sum(param.numel() for param in model.parameters()), min(seconds)


def measure_memory(setup: Setup, width: int, blocks: int, device: str, iterations: int) -> dict[str, float]:
    """The peak covers model construction and all iterations. On the CPU, it is the peak of resident memory."""
    _train(setup, width, 1, device, 2)  # This loads the libraries and compiles the kernels.
    before = reset_peak_memory(device)
    parameter_count, seconds = _train(setup, width, blocks, device, iterations)
    if device == "cuda":
        peaks = {"used": get_peak_memory(device), "held": torch.cuda.max_memory_reserved()}
    else:
        peaks = {"held": get_peak_memory(device)}
    return {"parameters": parameter_count, "seconds": seconds} | {name: peak - before for name, peak in peaks.items()}


def main() -> None:
    """Prints a table in Markdown."""
    parser = argparse.ArgumentParser(prog="python -m perf.memory", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects setups")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--blocks", type=int, default=13)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--only", choices=SETUPS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.width, args.blocks, args.iterations) < 1:
        parser.error("--width, --blocks and --iterations must be at least 1")
    if args.only:
        print(json.dumps(measure_memory(SETUPS[args.only], args.width, args.blocks, args.device, args.iterations)))
        return
    if not (names := [name for name in SETUPS if re.search(args.pattern, name)]):
        parser.error(f"no setup matches {args.pattern!r}; they are: {'; '.join(SETUPS)}")
    print("| AdamW | Parameters | Peak in use, B/p | Peak with the allocator's reserve, B/p | Iteration, ms |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        command = [sys.executable, "-m", "perf.memory", *sys.argv[1:], "--only", name]
        result = json.loads(subprocess.check_output(command))
        if args.device == "cpu":
            result["used"] = json.loads(subprocess.check_output(command, env=os.environ | _NO_MALLOC_CACHE_ENV))["held"]
        parameter_count = result["parameters"]
        used, held = result["used"] / parameter_count, result["held"] / parameter_count
        print(f"| {name} | {parameter_count:,} | {used:.2f} | {held:.2f} | {1e3 * result['seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
