"""The options and hyperparameters that all optimizers share. docs/api.md describes each."""

import math
from typing import Any, TypedDict

from torch import Tensor

from fused_optim.options.cautious import CAUTIOUS, CAUTIOUS_WEIGHT_DECAY
from fused_optim.options.clipping import ADAPTIVE_CLIPPING, MAX_UNORM, PERCENTILE_CLIPPING
from fused_optim.options.ema import EMA_DECAY
from fused_optim.options.norms import TRACK_NORMS
from fused_optim.options.skipping import SKIP_NONFINITE_TENSORS, SKIP_ZEROS
from fused_optim.options.spec import OptionSpec

Betas = tuple[float | Tensor, float | Tensor]

MAX_GRAD_NORM = OptionSpec("max_grad_norm", interval="(0, inf]", is_optional=True, scope="optimizer")
OPTIONS = (
    OptionSpec("state_format", "fp32", object, scope="layout"),
    OptionSpec("min_quantized_size", 4096, int, f"[0, {2**63})", scope="layout"),
    OptionSpec("block_wise", True, bool, scope="layout"),
    OptionSpec("master_weights", None, bool, is_optional=True, scope="layout"),
    OptionSpec("stochastic_rounding", False, bool, scope="layout"),
    OptionSpec("paged", False, bool, scope="layout"),
    # The trace hooks run in this order.
    SKIP_NONFINITE_TENSORS,
    ADAPTIVE_CLIPPING,
    PERCENTILE_CLIPPING,
    SKIP_ZEROS,
    CAUTIOUS_WEIGHT_DECAY,
    CAUTIOUS,
    MAX_UNORM,
    EMA_DECAY,
    TRACK_NORMS,
    MAX_GRAD_NORM,
    OptionSpec("skip_nonfinite", False, bool, scope="optimizer"),
    OptionSpec("capturable", False, bool, scope="optimizer"),
    OptionSpec("sharded_over", None, object, scope="optimizer"),
)
LAYOUT_DEFAULTS = {spec.name: spec.default for spec in OPTIONS if spec.scope == "layout"}
GROUP_DEFAULTS = {spec.name: spec.default for spec in OPTIONS if spec.scope != "optimizer"}
OPTIMIZER_DEFAULTS = {spec.name: spec.default for spec in OPTIONS if spec.scope == "optimizer"}
IGNORED_OPTIONS = ("fused", "foreach")
"""torch's choices between its implementations."""

LR = OptionSpec("lr", interval="[0, inf)", max_overshoot=math.inf)
HYPERPARAMETERS = (
    LR,
    OptionSpec("weight_decay", interval="[0, inf)", max_overshoot=math.inf),
    OptionSpec("decoupled_weight_decay", value_type=bool),
    OptionSpec("maximize", value_type=bool),
    OptionSpec("momentum", interval="[0, inf)", max_overshoot=math.inf, is_static=True),
    OptionSpec("dampening", interval="[0, 1]", max_overshoot=math.inf),
    OptionSpec("eps", interval="[0, inf)", may_be_sequence=True),
    OptionSpec("betas", value_type=tuple),
    OptionSpec("betas[0]", interval="[0, 1)", max_overshoot=1),
    OptionSpec("betas[1]", interval="[0, 1)"),
    OptionSpec("betas[2]", interval="[0, 1)"),
)
"""The names that have the same meaning in every optimizer of torch's."""
GROUP_OVERSHOOT = 1e-4
"""How far below 0 a new group or an override may be. A lower value is more likely a wrong sign than a schedule."""


class Options(TypedDict, total=False):
    """The options as keywords, for type checkers."""

    state_format: str | tuple[str, ...]
    min_quantized_size: int
    block_wise: bool
    stochastic_rounding: bool
    paged: bool
    skip_zeros: bool
    percentile_clipping: int
    max_unorm: float
    cautious: bool
    cautious_weight_decay: bool
    ema_decay: float | Tensor | None
    track_norms: bool
    adaptive_clipping: float | Tensor | None
    skip_nonfinite_tensors: bool
    max_grad_norm: float | None
    skip_nonfinite: bool
    sharded_over: Any
    fused: bool | None
    foreach: bool | None
    differentiable: bool


class AllOptions(Options, total=False):
    """Adds the two options that `FusedAdam` takes by position."""

    master_weights: bool | None
    capturable: bool
