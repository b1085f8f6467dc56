"""Raises for what would make a step in backward differ from an ordinary one."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from fused_optim.cuda_graphs import is_capturing
from fused_optim.distributed import sharding
from fused_optim.distributed.flat_buffers import belongs_to_fsdp1
from fused_optim.groups import Group, Settings
from fused_optim.state.param_registry import is_trainable
from fused_optim.step.backward.grad_placeholder import is_placeholder
from fused_optim.step.partition import ParamPartition, StepSchedule
from fused_optim.step.protocol import Optimizer
from mta.runtime.tensors import is_dtensor

LOSS_SCALING_ERROR = (
    "step_in_backward is incompatible with loss scaling, which must see all gradients before any weight changes. "
    "Train in bf16 without a scaler, and pass skip_nonfinite_tensors=True if you need a guard"
)
DDP_ERROR = (
    "step_in_backward is incompatible with DistributedDataParallel, which averages the gradients only after they are "
    "complete, and keeps a copy of them. Use FSDP2 (fully_shard), or call step_in_backward(False)"
)
ZEROED_GRADIENT_ERROR = (
    "step_in_backward frees the gradients, so it cannot keep them as zeros. Use zero_grad(set_to_none=True), or call "
    "step_in_backward(False)"
)
DISCARDED_STEP_ERROR = (
    "zero_grad() cannot discard the last backward: step_in_backward has applied it, and step() was not called. Put a "
    "backward that must not change the weights inside `with optimizer.accumulate():`"
)


def check_class(cls: type) -> None:
    """Code around `take_step` runs after the weights have changed, so its class must say that it allows for that."""
    for each in cls.__mro__:
        if "prepare_backward" in vars(each):
            return
        if "take_step" in vars(each):
            raise TypeError(
                f"{cls.__name__} cannot step in backward: {each.__name__} has its own take_step, but no "
                "prepare_backward. Use one of fused_optim's own optimizers, or define that method"
            )


def check_options(optimizer: Optimizer) -> None:
    """Checks the options of the whole optimizer. They may be assigned at any time."""
    if optimizer.max_grad_norm is not None:
        raise ValueError(
            "step_in_backward is incompatible with max_grad_norm, which needs all gradients before any update. "
            "Pass max_grad_norm=None, and adaptive_clipping to clip each tensor by itself"
        )
    if optimizer.skip_nonfinite:
        raise ValueError(
            "step_in_backward is incompatible with skip_nonfinite, which needs all gradients before any update. "
            "Pass skip_nonfinite_tensors=True instead, which skips each tensor by itself"
        )
    if is_capturing():
        raise RuntimeError("a step in backward cannot be captured in a CUDA graph; call step_in_backward(False)")


def check_rule(optimizer: Optimizer, plan: StepSchedule, params: Sequence[Tensor]) -> None:
    """The rule must update each tensor without the others."""
    name, sharded_over = optimizer.__class__.__name__, optimizer.sharded_over
    if plan.has_global_sums or plan.has_global_state:
        raise ValueError(
            f"{name} cannot step in backward: with these settings its rule has sums or state for all tensors together. "
            "Take ordinary steps, or use a rule that treats each tensor by itself, such as FusedAdamW"
        )
    if plan.schedule.has_extern_call and sharding.is_distributed() and (sharded_over or sharding.has_dtensors(params)):
        raise ValueError(
            f"{name} cannot step in backward on several ranks, which divide the work on all matrices among them. "
            "Take ordinary steps"
        )


def check_params(params: Sequence[Tensor]) -> None:
    """An ordinary step finds these errors before it changes anything, but a bucket sees only its own parameters."""
    if any(map(belongs_to_fsdp1, params)):
        raise ValueError("step_in_backward is incompatible with FSDP1. Use FSDP2 (fully_shard)")
    seen: dict[Any, int] = {}
    for index, param in enumerate(params):
        if not param.requires_grad:
            continue
        if not is_trainable(param):
            raise TypeError(
                f"parameter {index} has dtype {param.dtype}; expected float32, float16, bfloat16 or complex64"
            )
        if not param.is_leaf:
            raise ValueError(f"parameter {index} is not a leaf, so autograd does not say when it is complete")
        address = 0 if is_dtensor(param) or not param.numel() else param.data_ptr()
        if address and (first := seen.setdefault((param.device, address), index)) != index:
            raise ValueError(f"parameters {first} and {index} share memory. Tie weights by using one Parameter")


def check_placeholders_kept(updated_params: Iterable[Tensor]) -> None:
    """An ordinary step would use a gradient that was assigned or dropped after backward."""
    if not all(is_placeholder(param.grad) for param in updated_params):
        raise RuntimeError(
            "a parameter's grad was replaced or set to None between backward and step(), but step_in_backward had "
            "already applied it. Freeze a parameter with requires_grad_(False) before the forward pass, edit its "
            "gradient in a hook (Tensor.register_hook), or name it in step_in_backward(defer=...)"
        )


def snapshot_settings(groups: list[Group], partition: ParamPartition) -> list[tuple[int, Settings, Any]]:
    """Returns the group index, the numbers and the lr of each range of parameters, without synchronizing."""

    def snapshot_lr(lr: Any) -> Any:
        return lr if not isinstance(lr, Tensor) else lr.item() if lr.is_cpu else (id(lr), lr._version)

    return [(each.group_index, each.settings, snapshot_lr(groups[each.group_index]["lr"])) for each in partition.ranges]


def check_unchanged(old: list[tuple[int, Settings, Any]], new: list[tuple[int, Settings, Any]]) -> None:
    """Takes two results of `snapshot_settings`."""
    if old == new:
        return
    changes = (
        f"param_groups[{index}][{key!r}] changed from {value} to {after[key]}"
        for (index, numbers, lr), (_, new_numbers, new_lr) in zip(old, new, strict=False)
        for key, value in ({"lr": lr} | numbers).items()
        if key in (after := {"lr": new_lr} | new_numbers) and after[key] is not value and after[key] != value
    )
    raise RuntimeError(
        f"{next(changes, 'the groups or overrides changed')} between backward and step(), but step_in_backward had "
        "already used the old value. Change settings, and step the scheduler, after step() or before backward"
    )
