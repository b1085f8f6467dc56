"""How a GradScaler's scale, and its finding of an overflow, reach a step."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from fused_optim.amp import wrapper_lookup
from fused_optim.distributed.flat_buffers import belongs_to_fsdp1
from fused_optim.groups import Group, Settings, iter_params


@dataclass
class LossScaling:
    """What an optimizer knows of its scaler.

    The scaler mutates this object instead of assigning an attribute of the optimizer, because an assignment would land
    on a wrapper and never reach the optimizer inside it.
    """

    gate: Settings | None = None
    """What our GradScaler passes to one step."""
    process_group: Any = None
    has_supported_amp_scaling: bool = False
    """Whether `supports_amp_scaling` has ever been true."""

    def supports_amp_scaling(self, groups: list[Group], capturable: bool) -> bool:
        """Whether torch's GradScaler should leave unscaling and skipping to the step.

        Lightning then cannot clip, so it holds only where nothing else works: for CUDA graphs and fp16 gradients.
        It never holds under FSDP1, whose scaler would then not share an overflow between ranks.
        """
        first = next(iter_params(groups), None)
        if first is not None and belongs_to_fsdp1(first):
            return False
        # The answer is not kept, because `model.half()` changes the dtypes without telling the optimizer.
        is_supported = capturable or torch.float16 in map(attrgetter("dtype"), iter_params(groups))
        self.has_supported_amp_scaling |= is_supported
        return is_supported

    def find_scaler_argument(self, optimizer: Any) -> Any:
        """`optimizer` or its wrapper, if torch's GradScaler has set `found_inf` and `grad_scale` on either."""
        if self.has_supported_amp_scaling and getattr(optimizer, "found_inf", None) is None:
            optimizer = wrapper_lookup.find_scaler_argument()
        return None if getattr(optimizer, "found_inf", None) is None else optimizer

    def add_arguments(self, gate: Settings, optimizer: Any, sharded_over: Any) -> tuple[Settings, bool, Any]:
        """Returns `gate` with the scaler's values; whether the step must detect overflow; and over which ranks."""
        if self.gate is not None:
            gate = gate | self.gate
            return gate, "found_inf" not in gate, sharded_over or self.process_group
        if (optimizer := self.find_scaler_argument(optimizer)) is not None:
            found_inf = optimizer.found_inf
            gate = gate | {"found_inf": found_inf, "loss_scale": getattr(optimizer, "grad_scale", None)}
            wrapper_lookup.report_skip_to_accelerate(optimizer, found_inf)
        return gate, False, sharded_over
