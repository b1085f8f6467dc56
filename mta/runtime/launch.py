"""The launcher: runs a schedule over batches of tensors, on the devices that hold them.

A batch has the validated tensor descriptors of one call on one device. The extension builds batches from a kernel's
tensor lists, or from an optimizer's parameters and state. `LaunchCache` reuses the descriptors between steps.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mta import _C
from mta._C import (
    SUMS_PER_PASS,
    WINDOW_SIZE,
    Field,
    LaunchCache,
    Layout,
    OperandSource,
    ParamRanges,
    Signature,
    Storage,
    TensorBatch,
    build_batches_from_pairs,
    has_only_plain_tensors,
)
from mta.backends import cpu
from mta.runtime.tensors import check_device
from mta.scheduling import Pass, Schedule
from mta.scheduling.bodies import SLOT_COUNT
from mta.tracing import Program, RuleError, TraceFailure

__all__ = [
    "BACKENDS",
    "SUMS_PER_PASS",
    "WINDOW_SIZE",
    "AllReduceHook",
    "Arguments",
    "Field",
    "LaunchCache",
    "Layout",
    "OperandSource",
    "ParamRange",
    "ParamRanges",
    "ParamSlice",
    "PassResults",
    "ProgramVariant",
    "Signature",
    "Storage",
    "TensorBatch",
    "build_batches_from_pairs",
    "has_only_plain_tensors",
    "launch_schedule",
    "prepare_launch",
    "run_uninterrupted",
]

Arguments = dict[str, Any]
"""Launch arguments: scalars and tensors by name."""

_ALL_PASSES = 2**31


class ProgramVariant(NamedTuple):
    """What runs on the tensors of one variant of a traced function. `mta.tracing.select_variant` gives their order."""

    program_index: int
    """In the schedule."""
    needs_matrix_shape: bool = False
    reads_sizes: bool = False
    input_count: int = 0
    """The number of last operands that `TensorBatch.bind_inputs` sets."""
    error: Exception | None = None
    """If set, such a tensor raises it."""

    @staticmethod
    def from_program(program: Program, index: int, input_count: int = 0) -> "ProgramVariant":
        """`index` is that of `program` in the schedule."""
        return ProgramVariant(index, program.needs_matrix_shape, program.reads_sizes, input_count)

    @staticmethod
    def from_failure(failure: TraceFailure) -> "ProgramVariant":
        """For tensors that the function does not support."""
        return ProgramVariant(0, error=RuleError(failure.message))


class ParamRange(NamedTuple):
    """Consecutive parameters of one group that share their settings."""

    group_index: int
    first: int
    end: int
    """Indices into the group's params. An `end` of -1 means the length of the list at each step."""
    settings: Arguments
    """A missing key, such as lr, is read from the group at each step."""
    variants: Sequence[ProgramVariant]
    layouts: Sequence[Layout]
    """One for each of `variants`."""


class ParamSlice(NamedTuple):
    """Consecutive parameters of one ParamRange, for a step that updates only a subset."""

    range_index: int
    offset: int
    length: int
    seed: int
    """The index of the first one among all parameters of the optimizer. It seeds their rounding noise."""


class PassResults:
    """Views of one pass's reduction results for one batch. Later passes see any change to them."""

    def __init__(self, batch: TensorBatch, native_launch: _C.Launch, pass_: Pass) -> None:
        self.batch, self._launch, self._pass = batch, native_launch, pass_

    def get_reduction_buffer(self) -> Tensor:
        """Returns a matrix with a row per tensor, then one for all tensors, and a column per reduction slot."""
        size = (max(len(self.batch), 1) + 1) * SLOT_COUNT
        return self._launch.memory[self._pass.buffer_index * size :][:size].view(-1, SLOT_COUNT)

    def get_factored_results(self, index: int) -> list[Tensor]:
        """Returns, per tensor, the flat array of its program's FactoredResult at `index`, or an empty one."""
        memory = self._launch.memory
        floats = torch.empty(0, device=self.batch.device) if memory is None else memory.view(torch.float32)
        indices = [results[index].index if index < len(results) else -1 for results in self._pass.factored_results]
        return [floats[start:end] for start, end in self._launch.get_workspace_ranges(indices)]


AllReduceHook = Callable[[Pass, list[PassResults]], None]
"""Combines a pass's partial results in each batch into the results for whole tensors, and for all tensors."""


def _all_reduce_across_devices(pass_: Pass, results: list[PassResults]) -> None:
    """The AllReduceHook for tensors that are all in this process."""
    if pass_.global_slots and results:
        partial_sums = [result.get_reduction_buffer()[-1] for result in results]
        global_sums = torch.stack([sums.to(partial_sums[0].device) for sums in partial_sums]).sum(0)
        for sums in partial_sums:
            sums.copy_(global_sums)


class _Backends(dict[torch.device, _C.Backend]):
    def __missing__(self, device: torch.device) -> _C.Backend:
        check_device(device, "a tensor")
        if device.type == "cpu":
            return self.setdefault(device, cpu.create_backend())
        from mta.backends.cuda import runtime  # A CPU build of torch does not install cuda-bindings.

        return self.setdefault(device, runtime.create_backend(device.index, runtime.Tuning()))


BACKENDS = _Backends()
"""The backend of each device, created on first use."""


def launch_schedule(
    batches: Sequence[TensorBatch], schedule: Schedule, arguments: Arguments, outputs: dict[str, Tensor] | None = None,
    all_reduce: AllReduceHook | None = None, batch_arguments: Sequence[Arguments] = (),
) -> None:  # fmt: skip
    """Runs every pass. Validation and compilation come first, so an error or Ctrl-C never leaves a partial update.

    `outputs` are further arguments, which the first batch on their device writes. `all_reduce` runs after each pass
    with reductions, whose results the host never reads. `batch_arguments` has further arguments for each batch, such
    as per-tensor outputs.
    """
    if all_reduce is None and len(batches) == 1 and not batch_arguments:
        batch = batches[0]
        return _C.run_schedule(
            batch, schedule.native, arguments | outputs if outputs else arguments, BACKENDS[batch.device]
        )
    for _ in prepare_launch(batches, schedule, arguments, outputs, all_reduce, batch_arguments):
        pass
    return None


def prepare_launch(
    batches: Sequence[TensorBatch], schedule: Schedule, arguments: Arguments, outputs: dict[str, Tensor] | None = None,
    all_reduce: AllReduceHook | None = None, batch_arguments: Sequence[Arguments] = (),
) -> Iterator[None]:  # fmt: skip
    """Validates and compiles. The iterator runs the passes, and yields after each one that writes scratch arrays.

    Until its last item, nothing else has been written. The parameters are those of `launch_schedule`.
    """
    if all_reduce is None and schedule.has_global_sums:
        all_reduce = _all_reduce_across_devices
    launches = []
    for batch, extra in zip(batches, batch_arguments or [{}] * len(batches), strict=True):
        extra = extra | {name: tensor for name, tensor in (outputs or {}).items() if tensor.device == batch.device}
        launches.append(_C.Launch(batch, schedule.native, arguments | extra, BACKENDS[batch.device], bool(all_reduce)))

    def run_passes() -> Iterator[None]:
        next_pass = 0
        for index, pass_ in enumerate(schedule.passes):
            if all_reduce and (pass_.global_slots or pass_.has_tensor_results or any(pass_.factored_results)):
                _C.run_passes(launches, next_pass, next_pass := index + 1)
                all_reduce(pass_, [PassResults(*pair, pass_) for pair in zip(batches, launches, strict=True)])
            if pass_.has_extern_call:
                _C.run_passes(launches, next_pass, next_pass := index + 1)
                yield
        _C.run_passes(launches, next_pass, _ALL_PASSES)

    return run_passes()


def run_uninterrupted(calls: list[Callable[[], object]]) -> None:
    """Runs C functions with no bytecode between them, so that Ctrl-C is handled before or after all of them.

    If one raises, the rest do not run.
    """
    list(map(methodcaller("__call__"), calls))
