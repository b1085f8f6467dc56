"""Loads an optimizer from a torch.distributed checkpoint, one parameter at a time."""

import os
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fused_optim.checkpoint import group_remapping
from fused_optim.checkpoint.saved_state import DeferredState
from fused_optim.integrations.dcp import flat_keys, load_template, shard_scalars
from fused_optim.integrations.dcp.flat_keys import select_prefix
from fused_optim.integrations.dcp.load_template import Stored


def load_distributed_checkpoint(
    model: nn.Module,
    optimizer: Optimizer,
    checkpoint: str | os.PathLike[str] | Any,
    key: str = "optimizer",
    *,
    strict: bool = True,
) -> None:
    """Loads the optimizer, but not the model. Only one parameter's state is in memory in the checkpoint's format.

    `checkpoint` is a torch.distributed.checkpoint directory or a `StorageReader`. `key` is where the optimizer
    was in the saved dict, with dots between nested keys, or "" if it was the whole dict. Call it on every rank.
    Unless `strict` is False, a trainable parameter that the checkpoint does not know is an error.
    """
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

    if not group_remapping.has_our_groups(optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an optimizer of fused_optim")
    storage = FileSystemReader(checkpoint) if isinstance(checkpoint, str | os.PathLike) else checkpoint
    saved = _Reader(storage, key).read_checkpoint()
    set_optimizer_state_dict(model, optimizer, saved, options=StateDictOptions(strict=strict))


class _Reader:
    def __init__(self, storage: Any, key: str) -> None:
        self.storage, self.key, self.metadata = storage, key, storage.read_metadata()
        storage.set_up_storage_reader(self.metadata, False)
        stored = load_template.describe_entries(self.metadata)
        self.stored = select_prefix(stored, key)
        self.shard_scalars = shard_scalars.pop_scalars(self._read_values(shard_scalars.make_target(stored)))

    def read_checkpoint(self) -> dict[str, Any]:
        """Its groups are read now, and a parameter's state when the optimizer comes to it."""
        if stored_groups := load_template.get_stored_groups(self.stored):
            groups = [self._read(f"param_groups.{index}", each) for index, each in enumerate(stored_groups)]
            keys = {f"state.{key}": key for group in groups for key in group["params"]}
            state = {keys[prefix]: deferred for prefix, deferred in self._defer_states(list(keys)).items()}
            return {"state": state, "param_groups": groups}
        names = [key.removesuffix(".lr") for key in select_prefix(self.stored, "param_groups") if key.endswith(".lr")]
        if not names:
            raise ValueError(f"the checkpoint has no optimizer under {self.key!r}; {self._describe_keys()}")
        flat = flat_keys.group_by_prefix(self.stored, (f"param_groups.{name}" for name in names))
        flat_groups = {prefix: self._read(prefix, each) for prefix, each in flat.items()}
        return flat_groups | self._defer_states([f"state.{name}" for name in names])

    def _describe_keys(self) -> str:
        keys = (key.partition("param_groups.") for key in self.metadata.state_dict_metadata)
        found = sorted({prefix.removesuffix(".") for prefix, separator, _ in keys if separator})
        return f"pass {' or '.join(f'key={key!r}' for key in found)}" if found else "it has none at all"

    def _defer_states(self, prefixes: list[str]) -> dict[str, DeferredState]:
        return {
            prefix: DeferredState(flat_keys.unflatten_dict(entries, entries), partial(self._read, prefix, entries))
            for prefix, entries in flat_keys.group_by_prefix(self.stored, prefixes).items()
        }

    def _read(self, prefix: str, entries: Stored, param: Tensor | None = None) -> dict[str, Any]:
        prefix = f"{self.key}.{prefix}" if self.key else prefix
        values = self._read_values(flat_keys.add_prefix(prefix, load_template.make_targets(entries, {}, param)))
        shard_scalars.restore_scalars(values, self.shard_scalars)
        return flat_keys.unflatten_dict(select_prefix(values, prefix), entries)

    def _read_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """Each rank reads on its own, so ranks may have different parameters."""
        from torch.distributed.checkpoint import DefaultLoadPlanner

        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(values, self.metadata)
        (plan,) = self.storage.prepare_global_plan([self.storage.prepare_local_plan(planner.create_local_plan())])
        self.storage.read_data(plan, planner).wait()
        return values
