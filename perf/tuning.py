"""Times the CUDA kernels with alternative chunk sizes and launch bounds, and reports the fastest."""

import itertools
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch

from mta.backends.cuda.runtime import Tuning, create_backend
from mta.runtime import launch
from perf.inputs import INPUTS
from perf.job import Job
from perf.timing import Candidate, measure_device_seconds

TUNINGS = [Tuning(*choices) for choices in itertools.product((4096, 8192, 16384), (2, 3, 4))]


def _bind_backend(backend: Any, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    def call() -> Any:
        with mock.patch.dict(launch.BACKENDS, {torch.device("cuda", torch.cuda.current_device()): backend}):
            return function(*arguments)

    return call


def _format_tuning(tuning: Tuning) -> str:
    return f"chunk {tuning.chunk_size}, {tuning.resident_blocks} blocks" + (" (shipped)" if tuning == Tuning() else "")


def run_tuning(rows: dict[str, tuple[Job, str]], device: str, budget_seconds: float) -> None:
    """Prints each tuning's time on each row relative to the default's, and then the fastest tuning."""
    backends = {_format_tuning(tuning): create_backend(torch.cuda.current_device(), tuning) for tuning in TUNINGS}
    ratios: dict[str, list[float]] = {name: [] for name in backends}
    print(f"| Row | {' | '.join(backends)} |\n|---{'|--:' * len(backends)}|")
    for label, (job, input_name) in rows.items():
        # Each setup checks its result. All tunings are then timed on the tensors of the last setup.
        for backend in backends.values():
            ours = _bind_backend(backend, job.ours, INPUTS[input_name], device)()
        candidates = {
            name: Candidate(_bind_backend(backend, ours.run), ours.prepare) for name, backend in backends.items()
        }
        seconds = measure_device_seconds(candidates, budget_seconds)
        if seconds.keys() != backends.keys():
            print(f"| {label} | not timed, because the GPU had to wait for the host |", flush=True)
            continue
        for name, time in seconds.items():
            ratios[name].append(time / seconds[_format_tuning(Tuning())])
        print(f"| {label} | {' | '.join(f'{each[-1]:.3f}' for each in ratios.values())} |", flush=True)
    if not all(ratios.values()):
        raise SystemExit("No row could be timed.")
    means = {name: geometric_mean(each) for name, each in ratios.items()}
    print(f"| Geometric mean | {' | '.join(f'{mean:.3f}' for mean in means.values())} |")
    print(f"\nThe fastest is {min(means, key=means.__getitem__)}.")
