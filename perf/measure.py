"""Checks and times one job on one input."""

import gc
import re

import torch

from perf import peak_bandwidth, timing
from perf.checks import WrongResultError
from perf.inputs import INPUTS
from perf.job import Job
from perf.report import Row, Times

# Smaller inputs partly fit in a cache, so the peak bandwidth does not bound them.
LARGE_BYTES = 2e8

Notes = dict[str, list[str]]
"""Maps each reason why a figure is missing to the rows that it applies to."""


def summarize_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:100]}"


def _create_times(seconds: dict[str, float], peers: list[str]) -> Times:
    ours = seconds["ours"]
    return Times(1e3 * ours, {name: seconds[name] / ours for name in peers if name in seconds})


def measure_job(job: Job, input_name: str, device: str, peer_pattern: str, budget_seconds: float, notes: Notes) -> Row:
    """Raises if our own result is wrong. A peer that is wrong, or that cannot run, is omitted with a note."""

    def add_note(text: str) -> None:
        notes.setdefault(text, []).append(f"{job.name}: {input_name}")

    case = INPUTS[input_name]
    if case.needs_gpu:  # This input needs most of the GPU's memory, so that of earlier rows is released first.
        gc.collect()
        torch.cuda.empty_cache()
    byte_count = sum(job.traffic) * case.numel
    probes = peak_bandwidth.get_probe_candidates(job.traffic, device) if byte_count > LARGE_BYTES else {}
    candidates = {"ours": job.ours(case, device)}
    for name, setup in job.peers.items():
        if re.search(peer_pattern, name):
            try:
                candidate = setup(case, device)
                candidate.run()
                candidates[name] = candidate
            except WrongResultError as error:
                add_note(f"{name} is left out, because {error}")
            except Exception as error:  # A peer may raise anything on an unsupported platform.
                add_note(f"{name} did not run: {summarize_error(error)}")
    peers = list(candidates)[1:]

    if device == "cpu":
        call_seconds = memory_bound_seconds = timing.measure_call_seconds(candidates | probes, device, budget_seconds)
    else:
        call_seconds = timing.measure_call_seconds(candidates, device, budget_seconds)
        memory_bound_seconds = timing.measure_device_seconds(candidates | probes, budget_seconds) if probes else {}
        for name in candidates | probes if probes else ():
            if name not in memory_bound_seconds:
                add_note(f"{name} has no device time, because its launches could not be queued ahead of the GPU")
    if "ours" not in memory_bound_seconds:
        return Row(job.name, input_name, _create_times(call_seconds, peers), None, None, None)
    peak_rate = peak_bandwidth.compute_peak_rate(job.traffic, memory_bound_seconds, device) if probes else None
    return Row(
        job.name,
        input_name,
        _create_times(call_seconds, peers),
        None if device == "cpu" else _create_times(memory_bound_seconds, peers),
        byte_count / memory_bound_seconds["ours"] / 1e9 if byte_count else None,
        peak_rate and peak_rate / 1e9,
    )
