"""Finds weights whose memory the running backward will still read, through an alias such as `weight.data`."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# The parameter itself, and the Python object of its storage.
_MIN_USE_COUNT = 2


class SavedAliases:
    """Searching the graph is slow, so it happens only if a weight's storage has gained a reference."""

    def __init__(self) -> None:
        self._harmless_counts: dict[int, int] = {}
        """By the id of a weight: a use count at which the graph had no alias. A kept `state_dict()` raises it."""
        self._nodes_by_storage: dict[int, list[Any]] | None = None

    def is_still_saved(self, param: Tensor) -> bool:
        """Whether a node that has not released its tensors has one in the memory of `param`."""
        if type(param) not in (Tensor, torch.nn.Parameter):  # A subclass may have no storage.
            return False
        storage = param.untyped_storage()._cdata
        count = torch._C._storage_Use_Count(storage)
        if count > self._harmless_counts.get(id(param), _MIN_USE_COUNT):
            if self._nodes_by_storage is None:
                self._nodes_by_storage = _index_running_graphs()
            nodes = self._nodes_by_storage.get(storage, ())
            if any(_is_detached_alias(tensor, param) for node in nodes for tensor in _iter_saved_tensors(node)):
                return True
        self._harmless_counts[id(param)] = count
        return False

    def release_graph(self) -> None:
        """For the end of a backward."""
        self._nodes_by_storage = None


def _index_running_graphs() -> dict[int, list[Any]]:
    """Maps each storage to the nodes that have saved a tensor in it."""
    pending, seen, nodes_by_storage = list(_iter_root_nodes()), {None}, defaultdict(list)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (next_node for next_node, _ in node.next_functions)
            for tensor in _iter_saved_tensors(node):
                nodes_by_storage[tensor.untyped_storage()._cdata].append(node)
    return nodes_by_storage


def _iter_root_nodes() -> Iterator[Any]:
    """Only the call stack leads to the roots. Their thread waits for the one that runs a GPU's hooks."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                yield from (
                    root.grad_fn if isinstance(root, Tensor) else root.node for root in frame.f_locals["t_outputs"]
                )


@cache
def _list_saved_attributes(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def _iter_saved_tensors(node: Any) -> Iterator[Tensor]:
    """It runs no unpack hook, which would recompute a checkpoint."""
    values = list(getattr(node, "__dict__", {}).values())  # A custom function may keep tensors on its context.
    for name in _list_saved_attributes(node.__class__):
        try:
            values += [saved.data for saved in tree_leaves(getattr(node, name))]
        except RuntimeError:  # The node has released them.
            continue
    for value in tree_leaves(values):
        if type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            yield value


def _is_detached_alias(tensor: Tensor, param: Tensor) -> bool:
    """A node that adds to the gradient of `param` has run already, even if `retain_graph` has kept its tensors."""
    if tensor.requires_grad and (tensor is param or tensor._base is param):
        return False
    # Parameters may be parts of one buffer, as those of an RNN are.
    (start, end), (other_start, other_end) = map(_get_address_range, (tensor, param))
    return start < other_end and other_start < end


def _get_address_range(tensor: Tensor) -> tuple[int, int]:
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + length * tensor.itemsize
