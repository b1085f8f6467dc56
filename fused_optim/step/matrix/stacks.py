"""Groups the matrices that this rank works on into stacks, and moves each between scratch arrays and its functions."""

import math
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby
from operator import attrgetter

from torch import Tensor

from fused_optim.matrix.evaluation import ShapedState, StackEvaluator
from fused_optim.matrix.program import Round
from fused_optim.step.matrix.chunks import Chunk, Placement

StackKey = tuple[tuple[float, ...], float, Hashable]
"""What matrices must share besides their shape: the program's numbers, the step, and the formats of their state."""
_get_geometry = attrgetter("padded_shape", "is_gathered")


class Stack:
    """Matrices for which each function is called once."""

    def __init__(
        self, chunk: Chunk, placements: list[Placement], key: StackKey, states: dict[str, ShapedState]
    ) -> None:
        self._runs = list(_find_runs(placements))
        """The offset of each run of equal matrices in a scratch array, and its count and shape."""
        shapes = [shape for _, shape in self._runs]
        self._shape = (sum(shape[0] for shape in shapes), *placements[0].padded_shape)
        self.evaluator = StackEvaluator(chunk.program, shapes, states, len(placements), *key[:2])

    def run_round(self, current: Round, arrays: list[Tensor]) -> None:
        """Reads the round's arguments from the scratch `arrays`, and writes its results to them."""
        indices = {*current.arguments.values(), *current.results.values()}
        views = {
            index: [arrays[index][offset : offset + math.prod(shape)].view(shape) for offset, shape in self._runs]
            for index in indices
        }
        if self._runs[0][1] == self._shape:
            stacks = {index: runs[0] for index, runs in views.items()}
        else:
            stacks = {index: arrays[index].new_zeros(self._shape) for index in indices}
            for index in current.arguments.values():
                for padded, view in zip(self._slice_runs(stacks[index]), views[index], strict=True):
                    padded.copy_(view)
        self.evaluator.run_round(current, stacks, {index: stacks[index] for index in current.results.values()})
        for index in current.results.values() if self._runs[0][1] != self._shape else ():
            for padded, view in zip(self._slice_runs(stacks[index]), views[index], strict=True):
                view.copy_(padded)

    def _slice_runs(self, padded: Tensor) -> Iterator[Tensor]:
        parts = padded.split([shape[0] for _, shape in self._runs])
        return (part[tuple(map(slice, shape))] for part, (_, shape) in zip(parts, self._runs, strict=True))


def _find_runs(placements: list[Placement]) -> Iterator[tuple[int, tuple[int, ...]]]:
    for shape, equal in groupby(placements, key=attrgetter("member.matrix_shape")):
        numel, start, end = math.prod(shape), -1, -1
        for _, offset, count, _, _ in equal:
            if offset != end:
                if start >= 0:
                    yield start, ((end - start) // numel, *shape)
                start = offset
            end = offset + count * numel
        yield start, ((end - start) // numel, *shape)


def create_stacks(
    chunk: Chunk, keys: list[StackKey | None], get_states: Callable[[list[Placement]], dict[str, ShapedState]]
) -> list[Stack]:
    """`keys` has an item per placement, which is None if the step leaves it out."""
    stacks, start = [], 0
    for (key, _), run in groupby(zip(keys, map(_get_geometry, chunk.placements), strict=True)):
        placements = chunk.placements[start : (start := start + len(list(run)))]
        if key is not None:
            stacks.append(Stack(chunk, placements, key, get_states(placements)))
    return stacks
