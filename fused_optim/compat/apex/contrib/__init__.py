"""The implemented subset of apex.contrib."""

from fused_optim.compat.apex.contrib import clip_grad

__all__ = ["clip_grad"]
