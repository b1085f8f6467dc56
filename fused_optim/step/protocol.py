"""The public members of FusedOptimizer that a step uses. Importing that class here would be a cycle."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from fused_optim.groups import Group, Overrides, Settings
from fused_optim.state.param_registry import ParamRegistry
from fused_optim.state.store import StateStore


class Optimizer(Protocol):
    """FusedOptimizer documents these."""

    param_groups: list[Group]
    state: Any
    max_grad_norm: float | None
    skip_nonfinite: bool
    capturable: bool
    sharded_over: Any
    set_grad_none: bool
    grad_norm: Tensor | None
    step_skipped: Tensor | None
    rule: ClassVar[Callable[..., Any]]
    aliases: ClassVar[dict[str, Any]]
    spanning_options: ClassVar[tuple[str, ...]]
    decouples_weight_decay: ClassVar[bool]
    lr_dtype: ClassVar[torch.dtype]
    takes_sparse_gradients: ClassVar[bool]
    sparse_moment: ClassVar[str | None]

    @property
    def param_overrides(self) -> Overrides: ...
    @property
    def step_counters(self) -> dict[Tensor, Any]: ...
    @property
    def roster(self) -> ParamRegistry: ...
    @property
    def state_store(self) -> StateStore: ...
    def take_stray_options(self, group: Group) -> None: ...
    def rule_settings(self, settings: Settings) -> Settings: ...
    def local_pair(self, param: Any, grad: Any) -> tuple[Tensor, Tensor, torch.Size]: ...
    def rests_at_zero_gradient(self, settings: Settings) -> bool: ...
    def prepare_backward(self) -> None: ...
