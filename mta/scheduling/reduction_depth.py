"""Assigns a depth to each reduction. A pass can read only the reductions of a lower depth."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from mta.scheduling.bodies import get_absmax_nodes, is_loaded
from mta.tracing.graph import REDUCTION_OPS, Granularity, Node, sort_topologically
from mta.tracing.program import Program

ReductionDepths = dict[Node, int]


def _get_loaded_reductions(roots: Iterable[Node]) -> list[Node]:
    """Returns the reductions whose results `roots` read directly."""
    loads = filter(is_loaded, sort_topologically(roots, is_loaded))
    return [each for node in loads if node.args for each in ((node,) if node.op in REDUCTION_OPS else node.args)]


def get_min_depth(roots: Iterable[Node], depths: ReductionDepths) -> int:
    """Returns the lowest depth at which all reductions that `roots` read are complete."""
    return max((depths[node] + 1 for node in _get_loaded_reductions(roots)), default=0)


def get_final_loop_roots(program: Program) -> list[Node]:
    """Returns the roots of the loop that writes the elements, or an empty list if there is no such loop."""
    roots = [value for target, value, _ in program.stores if target and target.granularity is Granularity.ELEMENT]
    roots += [*program.finite_checks, *get_absmax_nodes(program).values()]
    return roots and [*roots, program.predicate, program.rounding_step or program.predicate, program.inverse_scale]


def _compute_min_depths(program: Program, common_depths: dict[Hashable, int]) -> ReductionDepths:
    """`common_depths` has the depth of each global sum and each extern pass. This increases them as needed."""
    depths: ReductionDepths = {}
    keys: dict[Node, Hashable] = {node: index for index, node in enumerate(program.global_sums)}
    keys |= {node: ("extern", index) for index, nodes in enumerate(program.extern_calls) for node in nodes}
    for node in program.nodes:
        if node.op in REDUCTION_OPS:
            depths[node] = get_min_depth(node.args, depths)
            if node in keys:
                depths[node] = common_depths[keys[node]] = max(depths[node], common_depths[keys[node]])
    return depths


def assign_depths(programs: Sequence[Program]) -> tuple[list[ReductionDepths], int]:
    """Returns the reduction depths of each program, and the depth at which all programs write their elements.

    Global sums and extern calls run as early as possible, at the same depth in all programs. Other reductions run as
    late as possible, because later passes read more operands anyway.
    """
    common_depths, previous = defaultdict[Hashable, int](int), None
    while common_depths != previous:
        previous = common_depths.copy()
        depths_by_program = [_compute_min_depths(program, common_depths) for program in programs]

    final_depth = 0
    for program, depths in zip(programs, depths_by_program, strict=True):
        element_depths = [depth for node, depth in depths.items() if node.args[0].granularity is Granularity.ELEMENT]
        final_depth = max(final_depth, get_min_depth(get_final_loop_roots(program), depths), *element_depths)

    for program, depths in zip(programs, depths_by_program, strict=True):
        max_depths = dict.fromkeys(_get_loaded_reductions(get_final_loop_roots(program)), final_depth - 1)
        for node in reversed(depths):
            if node not in program.global_sums and node.op != "extern_call":
                depths[node] = max(depths[node], min(max_depths.get(node, final_depth), final_depth))
            for dependency in _get_loaded_reductions(node.args):
                max_depths[dependency] = min(max_depths.get(dependency, depths[node]), depths[node] - 1)
        _merge_factored_passes(depths)
    return depths_by_program, final_depth


def _merge_factored_passes(depths: ReductionDepths) -> None:
    """Row and column reductions fuse only with each other, so each moves to the earliest such pass that it can join."""
    factored = [node for node in depths if node.granularity.is_factored and node.op != "realize"]
    nodes = [node for node in factored if node.args[0].granularity is Granularity.ELEMENT]
    for node in nodes:
        min_depth = get_min_depth(node.args, depths)
        depths[node] = min(depths[other] for other in nodes if depths[other] >= min_depth)
