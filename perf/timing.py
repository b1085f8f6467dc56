"""Times interleaved candidates: either each whole call, or only its GPU work."""

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

_MIN_ROUNDS, _MAX_ROUNDS = 5, 500
# The approximate GPU clock rate. An error only changes the length of the delay, which each sample verifies.
_CYCLES_PER_SECOND = 2e9
_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.002, 0.25

Sampler = Callable[[], float | None]
"""Takes one measurement, in seconds. It returns None if the measurement is invalid."""


class Candidate(NamedTuple):
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None
    """This is called before each run, and is not timed."""
    seconds: float | None = None
    """A premeasured time, for work that happens only once per process. `run` is then not timed."""


def measure_call_seconds(candidates: dict[str, Candidate], device: str, budget_seconds: float) -> dict[str, float]:
    """The median time from the start of a call on an idle device until both the host and the device are done."""
    synchronize = (lambda: None) if device == "cpu" else torch.cuda.synchronize

    def take_sample(candidate: Candidate) -> float:
        candidate.prepare()
        synchronize()
        start = time.perf_counter()
        candidate.run()
        synchronize()
        return time.perf_counter() - start

    premeasured = {name: candidate.seconds for name, candidate in candidates.items() if candidate.seconds is not None}
    samplers: dict[str, Sampler] = {
        name: partial(take_sample, candidate) for name, candidate in candidates.items() if name not in premeasured
    }
    return premeasured | (_measure_medians(samplers, budget_seconds) if samplers else {})


def measure_device_seconds(candidates: dict[str, Candidate], budget_seconds: float) -> dict[str, float]:
    """The median time that the current GPU needs for a call whose launches are all queued before the first one starts.

    A candidate is omitted from the result if its launches cannot be queued ahead. That happens when it reads a value
    back, or launches more kernels than CUDA's queue holds.
    """
    return _measure_medians(
        {name: _create_device_sampler(candidate) for name, candidate in candidates.items()}, budget_seconds
    )


def _create_device_sampler(candidate: Candidate) -> Sampler:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    delay = _MIN_DELAY_SECONDS

    def take_sample() -> float | None:
        nonlocal delay
        candidate.prepare()
        torch.cuda.synchronize()
        # bitsandbytes synchronizes after each tensor. Its kernels share one stream, so they are correct without it.
        with mock.patch.object(torch.cuda, "synchronize", lambda device=None: None):
            torch.cuda._sleep(int(delay * _CYCLES_PER_SECOND))
            host_start = time.perf_counter()
            start.record()
            candidate.run()
            end.record()
            # If the delay has already ended, the GPU may have been idle between two launches.
            was_queued_ahead = not start.query()
            # The next delay is twice this sample's host time.
            delay = min(_MIN_DELAY_SECONDS + 2 * (time.perf_counter() - host_start), _MAX_DELAY_SECONDS)
        end.synchronize()
        return start.elapsed_time(end) / 1e3 if was_queued_ahead else None

    return take_sample


def _measure_medians(samplers: dict[str, Sampler], budget_seconds: float) -> dict[str, float]:
    """Samples in rounds for `budget_seconds`. The order rotates, so that no candidate always runs first."""
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for warm_up in samplers.values():
        warm_up()
    gc.collect()
    deadline, rounds = time.perf_counter() + budget_seconds, 0
    while rounds < _MIN_ROUNDS or (time.perf_counter() < deadline and rounds < _MAX_ROUNDS):
        for name in names[rounds % len(names) :] + names[: rounds % len(names)]:
            if (seconds := samplers[name]()) is not None:
                samples[name].append(seconds)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items() if 2 * len(times) > rounds}
