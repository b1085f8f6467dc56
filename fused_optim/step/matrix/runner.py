"""Runs a step chunk by chunk: the kernels write scratch arrays, matrix functions change them, and the kernels update.

Everything is validated, compiled and allocated before the first chunk runs.
"""

import itertools
import math
import signal
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import sharding
from fused_optim.distributed.ownership import get_box_shape
from fused_optim.distributed.shard_reduction import ShardReduction
from fused_optim.matrix.evaluation import ShapedState
from fused_optim.matrix.exchange import Transfer
from fused_optim.state import shaped
from fused_optim.state.spec import State
from fused_optim.step.grad_scaling import GRAD_SQUARES, STEP_SKIPPED, get_norm_program
from fused_optim.step.matrix.chunks import Chunk, Member, Placement
from fused_optim.step.matrix.plan import MatrixPlan, MeshPlan
from fused_optim.step.matrix.stacks import Stack, StackKey, create_stacks
from fused_optim.step.step import ParamSubset, Step
from mta.formats.registry import FORMATS
from mta.runtime.launch import AllReduceHook, TensorBatch, launch_schedule, prepare_launch
from mta.scheduling import build_schedule

BuildBatches = Callable[[Step, ParamSubset], list[TensorBatch]]

# While one chunk's functions run, the next one is gathered and the previous one is scattered.
_PIPELINE_DEPTH = 3
_get_index = attrgetter("index")


def prepare_matrix_step(
    step: Step, plan: MatrixPlan, batches: list[TensorBatch], all_reduce: AllReduceHook | None, build: BuildBatches
) -> Callable[[], None]:
    """Returns the function that updates the parameters. `batches` and `all_reduce` are those for all of them."""
    preparation = _Preparation(step, plan, build, {id(owner) for batch in batches for owner in batch.owners})
    if STEP_SKIPPED in step.outputs:
        preparation.measure_gradients(batches, all_reduce)
    pipelines = [preparation.prepare_mesh(mesh) for mesh in plan.meshes]
    rest = preparation.prepare_launch(plan.rest, build(step, plan.rest)) if plan.rest.params else iter(())
    return partial(_run_pipelines, [*pipelines, ([rest], 1)])


class _Preparation:
    def __init__(self, step: Step, plan: MatrixPlan, build: BuildBatches, ids_with_gradients: set[int]) -> None:
        self._step, self._plan, self._build, self._ids_with_gradients = step, plan, build, ids_with_gradients
        self._arguments, self._store = step.arguments, step.optimizer.state_store
        self._numbers: dict[Any, tuple[float, ...]] = {}
        self._step_counts: dict[int, float] = {}
        """By the index of a member: its completed steps, or -1 if this step leaves it out."""
        self._states: dict[int, State] = {}
        self._buffers: dict[tuple[torch.device, int], Tensor] = {}

    def measure_gradients(self, batches: list[TensorBatch], all_reduce: AllReduceHook | None) -> None:
        """Writes the step's outputs, and the norm that every chunk needs."""
        step, outputs = self._step, dict(self._step.outputs)
        if measures_norm := step.partition.measures_norm:
            outputs[GRAD_SQUARES] = torch.empty((), dtype=torch.float64, device=batches[0].device)
            self._arguments = step.arguments | {GRAD_SQUARES: outputs[GRAD_SQUARES]}
        programs = (get_norm_program(measures_norm),) * len(step.partition.step_schedule.schedule.programs)
        launch_schedule(batches, build_schedule(programs), step.arguments, outputs, all_reduce)

    def prepare_launch(self, subset: ParamSubset, batches: list[TensorBatch]) -> Iterator[None]:
        """Returns the result of `mta.runtime.launch.prepare_launch`."""
        step, params = self._step, list(subset.params.values())
        all_reduce = ShardReduction(params, None).get_hook() if sharding.is_distributed() else None
        batches = batches or ([step.make_empty_batch(params[0].device)] if all_reduce else [])
        arguments = list(step.prepare_batches(batches) or [{} for _ in batches])
        if (squares := self._arguments.get(GRAD_SQUARES)) is not None:
            arguments = [
                each | {GRAD_SQUARES: squares.to(x.device)} for each, x in zip(arguments, batches, strict=True)
            ]
        return prepare_launch(
            batches, step.partition.step_schedule.schedule, step.arguments, None, all_reduce, arguments
        )

    def prepare_mesh(self, plan: MeshPlan) -> tuple[list[Iterator[None]], int]:
        """Returns a coroutine for each chunk, and how many of them may be in progress at once."""
        if plan.counted:
            self._read_step_counts(plan)
        depth = _PIPELINE_DEPTH if any(chunk.gather for chunk in plan.chunks) else 1
        return [self._prepare_chunk(chunk, index % depth) for index, chunk in enumerate(plan.chunks)], depth

    def _read_step_counts(self, plan: MeshPlan) -> None:
        """The host waits for the device. A matrix is updated if any rank has a gradient for it."""
        step, device = self._step, plan.chunks[0].device
        if step.is_captured:
            names = ", ".join(plan.counted[0].program.function_names)
            raise RuntimeError(
                f"a CUDA graph cannot capture this step, because the host reads the step count for {names}"
            )
        counters, missing = step.optimizer.step_counters, torch.full((), -1.0, dtype=torch.float32, device=device)
        params, active_ids = [member.param for member in plan.counted], self._ids_with_gradients
        tensors = [counters[param]["step"] if id(param) in active_ids else missing for param in params]
        counts = torch.stack([x if x.device == device and not x.ndim else x.to(device).reshape(()) for x in tensors])
        if STEP_SKIPPED in step.outputs:
            counts.masked_fill_(step.outputs[STEP_SKIPPED].to(device), -1)
        if plan.mesh is not None:
            sharding.reduce_over_mesh(counts, plan.mesh, "max")
        members_by_specs, shaped_specs = defaultdict(list), self._plan.shaped_specs
        for member, count in zip(plan.counted, counts.tolist(), strict=True):
            self._step_counts[index := member.index] = count
            if index in shaped_specs and (count >= 0 or id(member.param) in active_ids):
                members_by_specs[id(shaped_specs[index][1]), member.owner].append(member)
        for members in members_by_specs.values():
            self._ensure_states(members)

    def _ensure_states(self, members: list[Member]) -> None:
        """`members` have the same specs and owner."""
        first, get_state = members[0], self._store.state.get
        states = [get_state(member.param) or {} for member in members]
        is_owner = first.owner is None or first.owner == dist.get_rank()
        specs, devices = self._plan.shaped_specs[first.index][1], {member.param.device for member in members}
        if not (is_owner and len(devices) == 1 and shaped.are_states_ready(states, specs, first.param.device)):
            states = [self._create_state(member, is_owner) for member in members]
        self._states.update(zip(map(_get_index, members), states, strict=True))

    def _create_state(self, member: Member, is_owner: bool) -> State:
        """Creates or converts what the member lacks."""
        (info, specs), store, index = self._plan.shaped_specs[member.index], self._store, member.index
        if not (state := store.state.get(member.param)):  # Only other ranks have a gradient.
            store.ensure_state([info])
            state = store.state[member.param]
        if shaped.prepare_missing_state(state, info, specs, store):
            self._step_counts[index] = min(self._step_counts[index], 0)
        if is_owner:
            shaped.ensure_shaped_state(state, info, specs, store.schema)
        elif any(spec.name not in state for spec, _, _ in specs):
            state.update(shaped.make_placeholders(specs, member.param.device))
        return state

    def _get_stack_keys(self, chunk: Chunk) -> list[StackKey | None]:
        """Equal keys are mostly the same object, which makes comparing them fast."""
        cache: dict[Any, StackKey] = {}
        keys: list[StackKey | None] = []
        get_count, shaped_specs = self._step_counts.get, self._plan.shaped_specs
        for member, _, matrix_count, _, is_gathered in chunk.placements:
            index = member.index
            if (count := get_count(index)) is None:
                count = 0 if is_gathered or id(member.param) in self._ids_with_gradients else -1
            specs = shaped_specs[index][1] if index in shaped_specs else ()
            if count >= 0 and (variant := (member.range_index, count, matrix_count, id(specs))) not in cache:
                numbers = self._get_numbers(member, count)
                formats = [(spec.format, shape) for spec, shape, _ in specs]
                cache[variant] = (numbers, count + 1, (matrix_count, *formats)) if specs else (numbers, 0, None)
            keys.append(cache[variant] if count >= 0 else None)
        return keys

    def _get_numbers(self, member: Member, count: float) -> tuple[float, ...]:
        if (key := (member.range_index, member.program, count)) not in self._numbers:
            param_range = self._step.partition.ranges[member.range_index]
            settings = self._step.optimizer.param_groups[param_range.group_index] | param_range.settings
            self._numbers[key] = member.program.scalars.evaluate(settings, count)
        return self._numbers[key]

    def _get_stack_states(self, placements: list[Placement]) -> dict[str, ShapedState]:
        if (first_index := placements[0].member.index) not in self._plan.shaped_specs:
            return {}
        states, found = [self._states[each.member.index] for each in placements], {}
        for spec, shape, _ in self._plan.shaped_specs[first_index][1]:
            values = list(map(itemgetter(spec.name), states))
            encoded = [] if spec.format == FORMATS["fp32"] else [shaped.get_encoded(each, spec) for each in values]
            found[spec.name] = ShapedState(shape, [] if encoded else values, encoded)
        return found

    def _get_scratch_arrays(self, chunk: Chunk, buffer_index: int) -> list[Tensor]:
        if (key := (chunk.device, buffer_index)) not in self._buffers:
            chunks = (each for mesh in self._plan.meshes for each in mesh.chunks if each.device == chunk.device)
            self._buffers[key] = torch.empty(max(x.byte_count for x in chunks), dtype=torch.uint8, device=chunk.device)
        dtypes = chunk.program.scratch_dtypes
        parts = self._buffers[key][: chunk.byte_count].split([chunk.size * dtype.itemsize for dtype in dtypes])
        return [part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True)]

    def _prepare_chunk(self, chunk: Chunk, buffer_index: int) -> Iterator[None]:
        with torch.inference_mode(False):  # Functions may return these, and only normal tensors have a version.
            arrays = self._get_scratch_arrays(chunk, buffer_index)
        batches = self._build(self._step, chunk.subset)
        is_complete = sum(map(len, batches)) == len(chunk.offsets)
        for batch, array in itertools.product(batches, arrays):
            ids = chunk.offsets if is_complete else map(id, batch.owners)
            batch.add_scratch_array(array, list(map(chunk.offsets.__getitem__, ids)))
        stacks = create_stacks(chunk, self._get_stack_keys(chunk), self._get_stack_states)
        is_skipped = any(self._step_counts.get(each.member.index, 0) < 0 for each in chunk.placements)
        needs_zeros = is_skipped or (not is_complete and chunk.gather is not None)
        return _run_chunk(chunk, self.prepare_launch(chunk.subset, batches), stacks, arrays, needs_zeros)


def _run_chunk(
    chunk: Chunk, launch: Iterator[None], stacks: list[Stack], arrays: list[Tensor], needs_zeros: bool
) -> Iterator[None]:
    """Yields while a collective is in flight. With `needs_zeros`, parts of `arrays` are read but not written."""

    def get_shard(array: Tensor, transfer: Transfer) -> Tensor:
        offset, shape = chunk.offsets[id(chunk.items[transfer.item_index].member.param)], get_box_shape(transfer.box)
        return array[offset : offset + math.prod(shape)].view(shape)

    def get_region(array: Tensor, transfer: Transfer) -> Tensor:
        offset, shape = chunk.gathered_offsets[transfer.item_index], chunk.items[transfer.item_index].shape
        return array[offset : offset + math.prod(shape)].view(shape)[tuple(itertools.starmap(slice, transfer.box))]

    for array in arrays if needs_zeros else ():
        array.zero_()
    for current in chunk.program.rounds:
        next(launch)
        for array in map(arrays.__getitem__, current.arguments.values()) if chunk.gather else ():
            yield from chunk.gather.run(partial(get_shard, array), partial(get_region, array), array)  # type: ignore[union-attr]
        for stack in stacks:
            stack.run_round(current, arrays)
        while stacks and current is chunk.program.rounds[-1]:
            stacks.pop().evaluator.commit()
        for array in map(arrays.__getitem__, current.results.values()) if chunk.scatter else ():
            yield from chunk.scatter.run(partial(get_region, array), partial(get_shard, array), array)  # type: ignore[union-attr]
    for _ in launch:  # Other programs of the schedule may have more rounds.
        pass


def _run_pipelines(pipelines: list[tuple[list[Iterator[None]], int]]) -> None:
    with (
        _defer_interrupt(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        for coroutines, depth in pipelines:
            waiting, running = deque(coroutines), deque[Iterator[None]]()
            while waiting or running:
                if waiting and len(running) < depth:
                    running.append(waiting.popleft())
                # The newest goes first, so that its gather overlaps the functions of the one before.
                finished = [each for each in reversed(running) if next(each, StopIteration) is StopIteration]
                while running and running[0] in finished:  # A chunk's buffer is free once the earlier ones are too.
                    running.popleft()


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends, so that the step is complete. A second one takes effect at once."""
    handler, received = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def record_signal(*arguments: Any) -> None:
        received.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, record_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in received:
            handler(*arguments)
