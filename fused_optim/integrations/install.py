"""Connects the integrations to the core, which does not import them."""

from typing import Any

from fused_optim import callbacks
from fused_optim.integrations import fsdp1, zero_redundancy
from fused_optim.integrations.dcp import in_place, load_template, patches
from fused_optim.rule import get_rule


def install_integrations() -> None:
    """Apart from two functions, torch stays unchanged until the first optimizer is built."""
    zero_redundancy.patch_constructor()
    patches.patch_state_initialization()
    callbacks.AFTER_CONSTRUCTION.append(_patch_checkpointing)
    callbacks.AFTER_WEIGHT_CHANGE.extend([zero_redundancy.send_weights, fsdp1.drop_gathered_weights])


def _patch_checkpointing(optimizer: Any) -> None:
    load_template.SCHEMAS[get_rule(type(optimizer)).state_schema] = None
    in_place.OPTIMIZERS.add(optimizer)
    patches.patch_checkpoints()
    fsdp1.patch_checkpoints()
    zero_redundancy.patch_checkpoints()
