"""Fused kernels for the elementwise work on stacked values, between a rule's matrix functions."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fused_optim.matrix.dataflow import HostScalars, find_sources, is_source, make_state
from fused_optim.matrix.program import iter_scalars
from mta.caching import cache_once
from mta.formats.encoded import Encoded
from mta.formats.registry import Format
from mta.kernel import KernelTrace, Specialization
from mta.runtime.launch import OperandSource
from mta.runtime.operands import ListSpec
from mta.tracing import Proxy, TraceCache, Tracer
from mta.tracing.graph import ZERO, Node, cast_to_float, make_node, sort_topologically

Assignment = tuple[Node, str | None]
"""A value, and the name of the state that gets it. Without a name, it goes to a new array."""


class Segment(NamedTuple):
    """Assignments that one kernel runs. Its operands are `sources`, and then the new arrays."""

    assignments: tuple[Assignment, ...]
    sources: tuple[Node, ...]
    """Including the state that it only writes."""

    def launch(self, operands: Sequence[Sequence[Encoded]], arguments: dict[str, float], scalars: HostScalars) -> None:
        """Each operand has one item per tensor, all in one format. `arguments` are those of `name_arguments`."""
        specialization = _specialize(self, tuple(items[0].format for items in operands), scalars)
        lists = [list(tensors) for items in operands for tensors in zip(*map(Encoded.get_tensors, items), strict=True)]
        specialization.launch(None, lists, dict(arguments))


def name_arguments(numbers: Sequence[float], step: float) -> dict[str, float]:
    """Returns the launch arguments for the result of `HostScalars.evaluate`."""
    return {f"number {index}": float(number) for index, number in enumerate(numbers)} | {"step": step}


@cache_once
def fuse_assignments(assignments: tuple[Assignment, ...]) -> list[Segment]:
    """Those that share an operand have one shape, and must read it before any writes it."""
    segments: list[Segment] = []
    for value, name in assignments:
        sources = (*find_sources([value]), *([make_state(name)] if name else []))
        connected = [each for each in segments if not set(sources).isdisjoint(each.sources)]
        merged = Segment(
            (*(each for segment in connected for each in segment.assignments), (value, name)),
            tuple(dict.fromkeys((*(each for segment in connected for each in segment.sources), *sources))),
        )
        segments = [*(each for each in segments if each not in connected), merged]
    return segments


def _trace_segment(segment: Segment, scalars: HostScalars, tracer: Tracer, _: object) -> KernelTrace:
    values = [value for value, _ in segment.assignments]
    lowered = {source: tracer.get_operand(index).node for index, source in enumerate(segment.sources)}
    for node in iter_scalars(values):
        lowered[node] = tracer.get_scalar_input(f"number {scalars.indices[node]}", is_argument=True).node
        lowered[node] = make_node("not_equal", node.granularity, lowered[node], ZERO) if node.is_bool else lowered[node]
    for node in sort_topologically(values, lambda each: is_source(each) or each.is_scalar):
        if node not in lowered:
            lowered[node] = make_node(
                node.op, node.granularity, *map(lowered.__getitem__, node.args), payload=node.payload
            )
    written_indices, next_index = [], len(segment.sources)
    for value, name in segment.assignments:
        written_indices.append(segment.sources.index(make_state(name)) if name else next_index)
        next_index += name is None
        tracer.store(tracer.get_operand(written_indices[-1]).node, Proxy(cast_to_float(lowered[value]), True))
    if any(name for _, name in segment.assignments):
        tracer.round_stochastically(tracer.get_scalar_input("step", is_argument=True))
    return KernelTrace(tracer.build_program(), (), False, sum(1 << index for index in written_indices))


@cache_once
def _specialize(segment: Segment, formats: tuple[Format, ...], scalars: HostScalars) -> Specialization:
    traces = TraceCache[KernelTrace](_trace_segment).get(None, {}, partial(_trace_segment, segment, scalars))  # type: ignore[arg-type]
    sources, list_count = [], 0
    for format in formats:
        has_scales = format.auxiliary_dtype is not None
        sources.append(OperandSource(list_count, list_count + 1 if has_scales else -1, [format.name]))
        list_count += 1 + has_scales
    return Specialization(traces, ListSpec(list_count, tuple(sources)))
