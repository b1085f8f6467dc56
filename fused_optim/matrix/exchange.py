"""Moves regions of matrices between ranks, while other work goes on."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import collectives
from fused_optim.distributed.ownership import Box, get_box_shape
from fused_optim.distributed.rank_grid import RankGrid


class Transfer(NamedTuple):
    """One region of the item with this index, and the global ranks between which it moves."""

    item_index: int
    box: Box
    source: int
    destination: int


_TransfersByRank = list[list[Transfer]]
_GetView = Callable[[Transfer], Tensor]


class Exchange:
    """This rank's part in moving `transfers`, with one all-to-all for each dimension of the grid that they cross."""

    def __init__(self, grid: RankGrid, transfers: list[Transfer]) -> None:
        this_rank = dist.get_rank()
        self._sent = [transfer for transfer in transfers if transfer.source == this_rank]
        self._received = [transfer for transfer in transfers if transfer.destination == this_rank]
        self._hops: list[tuple[Any, _TransfersByRank, _TransfersByRank]] = []
        holders = [transfer.source for transfer in transfers]
        for hop_count, group in enumerate(grid.groups, 1):
            next_holders = [grid.find_holder(each.source, each.destination, hop_count) for each in transfers]
            if not _crosses_ranks(holders, next_holders):
                continue
            outgoing: _TransfersByRank = [[] for _ in range(dist.get_world_size(group))]
            incoming: _TransfersByRank = [[] for _ in outgoing]
            for transfer, sender, receiver in zip(transfers, holders, next_holders, strict=True):
                if sender == this_rank:
                    outgoing[dist.get_group_rank(group, receiver)].append(transfer)
                if receiver == this_rank:
                    incoming[dist.get_group_rank(group, sender)].append(transfer)
            self._hops.append((group, outgoing, incoming))
            holders = next_holders

    def run(self, get_source: _GetView, get_target: _GetView, like: Tensor) -> Iterator[None]:
        """Yields while each collective is in flight. `like` has the dtype and the device of the views."""
        views = {transfer: get_source(transfer) for transfer in self._sent}
        for group, outgoing, incoming in self._hops:
            device = collectives.get_supported_device(group, like.device)
            sent, received = _Message(outgoing, like.dtype, device), _Message(incoming, like.dtype, device)
            _copy_tensors(list(sent.views.values()), [views[transfer] for transfer in sent.views])
            work = dist.all_to_all_single(received.bytes, sent.bytes, received.sizes, sent.sizes, group, async_op=True)
            yield
            work.wait()  # type: ignore[union-attr]
            views = received.views
        _copy_tensors(list(map(get_target, self._received)), [views[transfer] for transfer in self._received])


def _crosses_ranks(senders: list[int], receivers: list[int]) -> bool:
    return senders != receivers


class _Message:
    """A flat buffer that is sent as bytes, which every backend supports."""

    def __init__(self, by_rank: _TransfersByRank, dtype: torch.dtype, device: torch.device) -> None:
        shapes = {transfer: get_box_shape(transfer.box) for transfers in by_rank for transfer in transfers}
        self.sizes = [dtype.itemsize * sum(math.prod(shapes[each]) for each in transfers) for transfers in by_rank]
        values = torch.empty(sum(self.sizes) // dtype.itemsize, dtype=dtype, device=device)
        self.bytes = values.view(torch.uint8)
        parts = values.split(list(map(math.prod, shapes.values()))) if shapes else ()
        self.views = {transfer: part.view(shapes[transfer]) for transfer, part in zip(shapes, parts, strict=True)}


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
