"""Divides the matrices of one mesh into chunks with bounded scratch memory, and lays out their scratch arrays."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import ownership
from fused_optim.distributed.ownership import Box, LoadBalancer, get_box_shape
from fused_optim.distributed.rank_grid import RankGrid
from fused_optim.matrix.exchange import Exchange, Transfer
from fused_optim.matrix.function import MAX_PADDED_NUMEL
from fused_optim.matrix.program import MatrixProgram
from fused_optim.step.step import ParamSubset, make_subset
from mta.runtime.tensors import unwrap_tensor

# Per chunk and rank, unless one parameter needs more. A CPU is faster within its cache, and a GPU on large stacks.
MAX_CHUNK_BYTES = {"cpu": 2**23, "cuda": 2**28}
# In elements. Kernels and matrix products are faster on aligned memory.
_ALIGNMENT = 64


class Member(NamedTuple):
    """A parameter whose rule calls matrix functions."""

    param: Tensor
    index: int  # type: ignore[assignment]
    """In the whole optimizer."""
    range_index: int
    program: MatrixProgram
    matrix_shape: tuple[int, ...]
    owner: int | None
    """The rank that has its state of its own shape, if several ranks share the parameter."""
    state_numel: int
    """Of that state. A stack of several parameters has a copy of it in fp32."""

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """It does not depend on other parameters, so that the results do not either."""
        padded = tuple(1 << (size - 1).bit_length() for size in self.matrix_shape)
        is_small = len(padded) == 2 and math.prod(padded) <= MAX_PADDED_NUMEL[self.param.device.type]
        return padded if is_small and self.program.allows_padding else self.matrix_shape


class WorkItem(NamedTuple):
    """What one rank works on: a parameter, or those matrices of a stack that lie within one shard."""

    member: Member
    shape: tuple[int, ...]
    parts: dict[int, Box]
    """The region that each global rank holds. It is empty if only the owner holds any."""
    owner: int | None
    """None if no other rank has the parameter."""


class Placement(NamedTuple):
    """Where this rank finds the whole matrices of one of its work items, in each scratch array."""

    member: Member
    offset: int
    count: int  # type: ignore[assignment]
    padded_shape: tuple[int, ...]
    is_gathered: bool


@dataclass
class Chunk:
    """Parameters of one program and device. Each scratch array has their shards, and then the gathered matrices."""

    program: MatrixProgram
    device: torch.device
    subset: ParamSubset
    offsets: dict[int, int]
    """Of each shard, by the parameter's id, in the order of the groups."""
    size: int
    placements: list[Placement]
    items: list[WorkItem]
    """Those that ranks exchange."""
    gathered_offsets: dict[int, int]
    """By the index in `items`, for those that this rank owns."""
    gather: Exchange | None
    scatter: Exchange | None

    @property
    def byte_count(self) -> int:
        """Of all its scratch arrays."""
        return self.size * sum(dtype.itemsize for dtype in self.program.scratch_dtypes)


def _create_work_items(member: Member, balancer: LoadBalancer | None) -> list[WorkItem]:
    param, matrix_shape = member.param, member.matrix_shape
    if balancer is None:
        return [WorkItem(member, tuple(unwrap_tensor(param, "a parameter").shape), {}, None)]
    boxes, ndim = ownership.compute_shard_boxes(param), len(matrix_shape)
    shapes = [tuple(param.shape), *map(get_box_shape, boxes.values())]
    if member.owner is not None or any(shape[-ndim:] != matrix_shape for shape in shapes):
        regions = [(tuple(param.shape), boxes)]
    else:
        ranks_by_box = defaultdict(list)
        for rank, box in boxes.items():
            ranks_by_box[box].append(rank)
        regions = [
            (shape := get_box_shape(box), dict.fromkeys(ranks, tuple((0, size) for size in shape)))
            for box, ranks in ranks_by_box.items()
        ]
    items = []
    for shape, parts in regions:
        candidates = list(parts) if len(set(parts.values())) == 1 else ownership.get_mesh_ranks(param)
        cost = ownership.estimate_cost(math.prod(shape), matrix_shape)
        owner = balancer.assign(cost, candidates if member.owner is None else [member.owner])
        items.append(WorkItem(member, shape, {} if list(parts) == [owner] else parts, owner))
    return items


def _get_sort_key(member: Member) -> tuple:
    """Costly matrices come first, which balances the ranks, and equal ones are adjacent."""
    padded_shape = member.padded_shape
    cost = ownership.estimate_cost(math.prod(padded_shape), padded_shape)
    return -cost, padded_shape, member.matrix_shape, member.param.numel(), member.index


def create_chunks(
    member_lists: Iterable[list[Member]], grid: RankGrid | None, range_starts: Sequence[int]
) -> Iterator[Chunk]:
    """Each list has one program and device. Every rank of `grid` gets the same sequence of chunks."""
    balancer = LoadBalancer() if grid else None
    for members in member_lists:
        yield from (_lay_out_chunk(items, grid, range_starts) for items in _split_work(members, balancer))


def _split_work(members: list[Member], balancer: LoadBalancer | None) -> Iterator[list[WorkItem]]:
    """Yields the items of each chunk."""
    first = members[0]
    max_bytes = MAX_CHUNK_BYTES[first.param.device.type]
    element_bytes = sum(dtype.itemsize for dtype in first.program.scratch_dtypes)
    items, byte_counts = list[WorkItem](), Counter[int | None]()
    for member in sorted(members, key=_get_sort_key):
        new_items = _create_work_items(member, balancer)
        state_bytes = member.state_numel * torch.float32.itemsize
        added = {item.owner: math.prod(item.shape) * element_bytes + state_bytes for item in new_items}
        if any(byte_counts[owner] and byte_counts[owner] + count > max_bytes for owner, count in added.items()):
            yield items
            items, byte_counts = [], Counter()
        items += new_items
        byte_counts.update(added)
    yield items


def _lay_out_chunk(items: list[WorkItem], grid: RankGrid | None, range_starts: Sequence[int]) -> Chunk:
    this_rank, end = grid and dist.get_rank(), 0

    def allocate(members: list[Member], sizes: list[int]) -> Iterator[int]:
        nonlocal end
        for _, run in groupby(zip(members, sizes, strict=True), key=lambda pair: pair[0].matrix_shape):
            end = -(-end // _ALIGNMENT) * _ALIGNMENT
            for _, size in run:
                yield end
                end += size

    members = list({item.member.index: item.member for item in items}.values())
    shard_offsets = list(allocate(members, [unwrap_tensor(each.param, "a parameter").numel() for each in members]))
    offsets = {id(member.param): offset for member, offset in zip(members, shard_offsets, strict=True)}
    exchanged = [item for item in items if item.parts]
    owned = {index: item for index, item in enumerate(exchanged) if item.owner == this_rank}
    owned_offsets = list(allocate([x.member for x in owned.values()], [math.prod(x.shape) for x in owned.values()]))
    located = [(x, offsets[id(x.member.param)]) for x in items if not x.parts and x.owner == this_rank]
    placements = [
        Placement(
            x.member,
            offset,
            math.prod(x.shape) // math.prod(x.member.matrix_shape),
            x.member.padded_shape,
            bool(x.parts),
        )
        for x, offset in (*located, *zip(owned.values(), owned_offsets, strict=True))
    ]
    subset = make_subset({member.index: member.param for member in members}, range_starts)
    gather, scatter = _create_exchanges(grid, exchanged) if grid and exchanged else (None, None)
    return Chunk(
        members[0].program, members[0].param.device, subset, {key: offsets[key] for key in subset.params},
        -(-end // _ALIGNMENT) * _ALIGNMENT, placements, exchanged, dict(zip(owned, owned_offsets, strict=True)), gather,
        scatter,
    )  # fmt: skip


def _create_exchanges(grid: RankGrid, items: list[WorkItem]) -> tuple[Exchange, Exchange]:
    gathered, returned = [], []
    for index, (_, _, parts, owner) in enumerate(items):
        assert owner is not None
        # Of the replicas of a region, the rank nearest to the owner sends it.
        senders = {box: rank for rank, box in sorted(parts.items(), key=lambda pair: -abs(pair[0] - owner))}
        gathered += [Transfer(index, box, rank, owner) for box, rank in senders.items()]
        returned += [Transfer(index, box, owner, rank) for rank, box in parts.items()]
    return Exchange(grid, gathered), Exchange(grid, returned)
