"""The optimizers and multi-tensor ops of NVIDIA apex."""

from fused_optim.compat.apex import amp_C, contrib, multi_tensor_apply, optimizers

__all__ = ["amp_C", "contrib", "multi_tensor_apply", "optimizers"]
