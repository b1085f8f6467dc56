"""Detects replicas among ranks that were declared to hold different shards. A norm would count them twice."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.cuda_graphs import is_capturing
from fused_optim.distributed import collectives
from mta.runtime.tensors import is_dtensor

_FINGERPRINT_TENSOR_COUNT = 32


class ReplicaCounts(NamedTuple):
    """The number of ranks in a group that hold the same plain tensors, and the same DTensors, as this rank."""

    plain: int = 1
    dtensors: int = 1
    has_replicas: bool = False
    """Whether any rank of the group has a replica. All ranks agree on this."""


NO_REPLICAS = ReplicaCounts()


class Fingerprint(NamedTuple):
    """Hashes of the minima and maxima of some tensors. Unlike sums, these do not depend on the thread count."""

    tensor_count: int
    weight_hash: int
    gradient_hash: int
    has_usable_gradients: int
    """False for zero or non-finite gradients, which are equal across shards too."""
    is_nonconstant: int
    """False if every tensor is filled with one value. Such shards are equal too."""


def _compute_min_max(tensor: Any) -> tuple[float, float]:
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    elif type(tensor) not in (Tensor, torch.nn.Parameter):  # Its storage may hold encoded values.
        tensor = tensor.float()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if not tensor.numel():
        return 0.0, 0.0
    low, high = (tensor.detach().real if tensor.is_complex() else tensor.detach()).aminmax()
    return float(low), float(high)


def _compute_fingerprint(params: Sequence[Any]) -> Fingerprint:
    params = list(islice((param for param in params if param.grad is not None), _FINGERPRINT_TENSOR_COUNT))
    weights, gradients = (
        [_compute_min_max(param) for param in params],
        [_compute_min_max(param.grad) for param in params],
    )
    # A mesh accounts for its own replicas, so only ranks with equal coordinates in different meshes can match.
    coordinates = [tuple(param.device_mesh.get_coordinate() or ()) for param in params if is_dtensor(param)]
    values = [value for pair in gradients for value in pair]
    return Fingerprint(
        len(params),
        hash((*weights, *coordinates, *(param.numel() for param in params))),
        hash(tuple(gradients)),
        any(values) and all(map(math.isfinite, values)),
        any(low != high for low, high in weights + gradients),
    )


def _compare_ranks(params: Sequence[Tensor], group: Any) -> ReplicaCounts | None:
    """Returns None on every rank if the gradients cannot distinguish replicas from shards."""
    params_by_kind = [[param for param in params if is_dtensor(param) == kind] for kind in (False, True)]
    local_fingerprints = list(map(_compute_fingerprint, params_by_kind))
    gathered = torch.zeros(2, dist.get_world_size(group), len(Fingerprint._fields), dtype=torch.int64, device="cpu")
    gathered[:, dist.get_rank(group)] = torch.tensor(local_fingerprints, device="cpu")
    preferred_device = next((param.device for param in params if param.is_cuda), gathered.device)
    gathered = gathered.to(collectives.get_common_device(group, preferred_device))
    dist.all_reduce(gathered, group=group)

    by_kind = [[Fingerprint(*fields) for fields in by_rank if fields[0]] for by_rank in gathered.tolist()]
    counts, has_replicas = [], False
    for local_fingerprint, fingerprints in zip(local_fingerprints, by_kind, strict=True):
        weight_counts = Counter(each.weight_hash for each in fingerprints)
        if any(weight_counts[each.weight_hash] > 1 and not each.has_usable_gradients for each in fingerprints):
            return None
        fingerprint_counts = Counter(each for each in fingerprints if each.is_nonconstant)
        counts.append(fingerprint_counts[local_fingerprint] or 1)
        has_replicas |= any(count > 1 for count in fingerprint_counts.values())
    return ReplicaCounts(counts[0], counts[1], has_replicas) if any(by_kind) else None


class ReplicaCheck:
    """Compares the ranks of each group only once, because the comparison synchronizes the host with the device."""

    def __init__(self) -> None:
        self._cache: WeakKeyDictionary[Any, ReplicaCounts] = WeakKeyDictionary()

    def count_replicas(self, params: Sequence[Tensor], group: Any, must_be_shards: bool) -> ReplicaCounts:
        """Counts the ranks of `group` that hold these gradients. With `must_be_shards`, any replica raises."""
        counts = self._cache.get(group) or (None if is_capturing() else _compare_ranks(params, group))
        if counts is None:
            return NO_REPLICAS
        if counts.has_replicas and must_be_shards:
            raise ValueError(
                "several ranks of the process group hold the same weights and gradients, so a norm over that group "
                'would count them more than once. Pass sharded_over="replicated" if each rank has all the gradients '
                "(DDP), or a group whose ranks all hold different parts of the model"
            )
        self._cache[group] = counts
        return counts
