"""Splits a traced rule into the part that the step's kernels run, and the part that runs on stacks of matrices.

They exchange values through scratch arrays, in *rounds*: the kernels write arguments, matrix functions run, and the
kernels read results. A further round is needed only if an argument mixes a result with values of the parameter's shape.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from fused_optim.matrix import dataflow
from fused_optim.matrix.dataflow import CALL, RESULT, STATE, HostScalars, find_sources, is_source, is_stacked
from mta.caching import cache_once
from mta.tracing import Granularity, RuleError
from mta.tracing.graph import ZERO, Node, apply_op, expand_node, make_node, sort_topologically

Argument = tuple[Node, torch.dtype]


@dataclass
class Round:
    """The values are indices of scratch arrays."""

    arguments: dict[Argument, int] = field(default_factory=dict)
    calls: list[Node] = field(default_factory=list)
    results: dict[Node, int] = field(default_factory=dict)


def get_array_arguments(call: Node) -> tuple[Node, ...]:
    """Returns the positional arguments of a call's node."""
    return call.args[: call.payload.array_count]


class MatrixProgram:
    """The calls of one traced rule. Equal programs are the same object."""

    def __init__(self, roots: tuple[Node, ...], stores: tuple[tuple[str, Node], ...], is_skipped: Node) -> None:
        """`roots` are the values that the step's kernels need, and `stores` the new state with its own shape."""
        self.stores = dict(stores)
        for name, value in stores:
            if not (is_stacked(value) or dataflow.is_known_on_host(value.args[0] if value.op == "expand" else value)):
                raise RuleError(
                    f"state.{name} has a shape of its own, so it can be computed only by matrix functions, and "
                    "elementwise from their results, hyperparameters and the step"
                )
        nodes = sort_topologically([*roots, *self.stores.values()])
        calls = [node for node in nodes if node.op == CALL]
        arguments = [argument for call in calls for argument in get_array_arguments(call)]
        self.stacked_arguments = set(filter(is_stacked, arguments))
        kernel_sources = find_sources([*roots, *(each for each in arguments if each not in self.stacked_arguments)])
        if names := [node.payload for node in kernel_sources if node.op == STATE]:
            raise RuleError(
                f"state.{names[0]} has a shape of its own, so only a matrix function can reduce it, or combine it with "
                "values of the parameter's shape"
            )
        self.rounds: list[Round] = []
        self.scratch_dtypes: list[torch.dtype] = []
        self._assign_rounds(calls, kernel_sources)
        self._kernel_nodes: dict[Node, Node] = {}
        self.extern_calls = tuple(self._lower_round(each, is_skipped) for each in self.rounds)

        stacked = [*self.stores.values(), *(each for each in arguments if each in self.stacked_arguments)]
        self.scalars = HostScalars(
            [*(node for call in calls for node in call.args[call.payload.array_count :]), *iter_scalars(stacked)]
        )
        uses = [*(each for each in arguments if not is_source(each)), *kernel_sources]
        uses += [source for node in stacked for source in find_sources([node])]
        self.use_counts = Counter(uses)
        """Of each argument and source. A function gets a copy of what has another use."""
        self.allows_padding = not stores and all(call.payload.function.allows_padding for call in calls)
        self.function_names = list(dict.fromkeys(call.payload.function.name for call in calls))

    @property
    def needs_step_counts(self) -> bool:
        """Whether the host must read the step counts, and whether the step is skipped."""
        return bool(self.stores) or self.scalars.reads_step

    def _assign_rounds(self, calls: list[Node], kernel_sources: list[Node]) -> None:
        indices: dict[Node, int] = {}
        for call in calls:
            indices[call] = max(
                (
                    indices[source.args[0]] + (argument not in self.stacked_arguments)
                    for argument in get_array_arguments(call)
                    for source in find_sources([argument])
                    if source.op == RESULT
                ),
                default=0,
            )
        for index in range(max(indices.values(), default=-1) + 1):
            current = Round(calls=[call for call in calls if indices[call] == index])
            for call in current.calls:
                for argument in get_array_arguments(call):
                    key = argument, call.payload.function.dtype
                    if argument not in self.stacked_arguments and key not in current.arguments:
                        current.arguments[key] = self._add_scratch_array(key[1])
            reusable = list(current.arguments.values())
            for result in (source for source in kernel_sources if indices[source.args[0]] == index):
                dtype = result.args[0].payload.function.dtype
                matching = [each for each in reusable if self.scratch_dtypes[each] is dtype]
                current.results[result] = matching[0] if matching else self._add_scratch_array(dtype)
                reusable = [each for each in reusable if each != current.results[result]]
            self.rounds.append(current)
        if not (self.rounds and self.rounds[0].arguments):
            raise RuleError(
                "a rule with state of its own shape must pass the gradient or a moment to a matrix function"
            )

    def _add_scratch_array(self, dtype: torch.dtype) -> int:
        self.scratch_dtypes.append(dtype)
        return len(self.scratch_dtypes) - 1

    def _lower_round(self, current: Round, is_skipped: Node) -> tuple[Node, ...]:
        """A skipped step writes zeros, so that no function sees a value that is not finite."""
        extern_calls = []
        for (argument, _), index in current.arguments.items():
            value = expand_node(apply_op("select", is_skipped, ZERO, self.lower(argument)), Granularity.ELEMENT)
            extern_calls.append(make_node("extern_call", Granularity.ELEMENT, value, payload=index))
        for result, index in current.results.items():
            self._kernel_nodes[result] = make_node("extern_result", Granularity.ELEMENT, *extern_calls, payload=index)
        return tuple(extern_calls)

    def lower(self, root: Node) -> Node:
        """Returns the node with which the step's kernels compute `root`."""
        lowered = self._kernel_nodes
        for node in sort_topologically([root], lowered.__contains__):
            if node not in lowered:
                args = map(lowered.__getitem__, node.args)
                lowered[node] = make_node(node.op, node.granularity, *args, payload=node.payload)
        return lowered[root]


def iter_scalars(stacked: Iterable[Node]) -> Iterator[Node]:
    """Yields the numbers that stacked values read, other than constants."""
    nodes = sort_topologically(stacked, lambda node: is_source(node) or node.is_scalar)
    return (node for node in nodes if node.is_scalar and node.op != "constant")


_intern_program = cache_once(MatrixProgram)


def split_rule(roots: Iterable[Node], stores: Mapping[str, Node], is_skipped: Node) -> MatrixProgram | None:
    """Returns None for a rule that is elementwise. The parameters are those of `MatrixProgram`."""
    roots = tuple(roots)
    return _intern_program(roots, tuple(stores.items()), is_skipped) if stores or find_sources(roots) else None
