"""Trains with one configuration, checks that the loss decreases, and times the iterations."""

import gc
import importlib
import statistics
import time
from typing import Any

import torch

from perf import timing
from perf.checks import WrongResultError
from perf.peak_memory import get_peak_memory, reset_peak_memory
from perf.training.configurations import MAX_GRAD_NORM, OUR_PACKAGE, Configuration
from perf.training.models import Workload, create_model_and_batch
from perf.training.report import TrainingRow

# Every iteration trains on the same batch, so a working optimizer lowers the loss by far more than this fraction.
_MIN_LOSS_DECREASE = 0.05


class _HostEvent:
    """The CPU's counterpart of a recorded CUDA event."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1e3 * (end._seconds - self._seconds)


def _record_event(device: str) -> Any:
    if device == "cpu":
        return _HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _read_clock_when_idle(device: str) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def measure_training(name: str, configuration: Configuration, workload: Workload, device: str) -> TrainingRow:
    """Raises WrongResultError if the loss does not decrease."""
    # Imports are excluded from the first step's time. Any optimizer's constructor would import torch._dynamo.
    for module in ("torch._dynamo", configuration.package):
        importlib.import_module(module)
    gc.collect()
    if device != "cpu":
        torch._C._host_emptyCache()  # Otherwise a row would reuse the pinned memory of an earlier one.
    baseline_bytes = reset_peak_memory(device)
    model, tokens = create_model_and_batch(workload, device, configuration.dtype)
    reset_peak_memory(device)  # A bf16 model is initialized in fp32.

    start = _read_clock_when_idle(device)
    optimizers = configuration.create_optimizers(model, workload.lr)
    constructor_seconds = _read_clock_when_idle(device) - start
    losses, step_events = [], []

    def run_forward_and_backward() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=configuration.dtype == torch.float32):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        losses.append(loss.detach())

    def run_step() -> None:
        if configuration.clips and configuration.package != OUR_PACKAGE:
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def run_iteration() -> None:
        run_forward_and_backward()
        # Synchronizing here would keep an optimizer's host work from overlapping with backward.
        start_event = _record_event(device)
        run_step()
        step_events.append((start_event, _record_event(device)))

    start = _read_clock_when_idle(device)
    run_forward_and_backward()
    if not configuration.steps_in_backward:
        start = _read_clock_when_idle(device)
    run_step()
    first_step_seconds = constructor_seconds + _read_clock_when_idle(device) - start

    iteration_seconds = timing.measure_call_seconds({name: timing.Candidate(run_iteration)}, device, budget_seconds=0)[
        name
    ]
    step_milliseconds = statistics.median(begin.elapsed_time(end) for begin, end in step_events[1:])
    first_loss, last_loss = float(losses[0]), float(losses[-1])
    if not last_loss < (1 - _MIN_LOSS_DECREASE) * first_loss:
        raise WrongResultError(
            f"the loss went from {first_loss:.3f} to {last_loss:.3f} in {len(losses)} iterations; "
            f"expected a decrease of at least {_MIN_LOSS_DECREASE:.0%}"
        )
    return TrainingRow(
        name=name,
        master_weights=configuration.master_weights,
        clips=configuration.clips,
        parameter_count=sum(param.numel() for param in model.parameters()),
        tokens_per_second=tokens.numel() / iteration_seconds,
        iteration_milliseconds=1e3 * iteration_seconds,
        step_milliseconds=None if configuration.steps_in_backward else step_milliseconds,
        first_step_seconds=first_step_seconds,
        peak_bytes=get_peak_memory(device) - baseline_bytes,
        first_loss=first_loss,
        last_loss=last_loss,
    )
