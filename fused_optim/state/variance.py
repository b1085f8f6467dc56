"""Converts a second moment between the mean square that torch stores and a variance.

Rounding a mean square and a mean would swamp their difference, so a rule that needs it can store it instead.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from fused_optim.state.spec import StateSpec
from mta.formats.encoded import Encoded
from mta.formats.registry import FORMATS


def add_mean_square(values: Tensor, mean: Tensor, sign: int) -> Tensor:
    """Turns a variance into a mean square, or with `sign=-1` a mean square into a variance."""
    if values.is_complex():  # Its two parts are independent moments.
        return torch.complex(*(add_mean_square(part(values), part(mean), sign) for part in (torch.real, torch.imag)))
    return values.addcmul(mean, mean, value=sign).clamp_min(0)


def convert_variances(moments: dict[str, Encoded], variances: Iterable[StateSpec], used: Collection[str]) -> None:
    """Changes `moments` so that it holds each variance whose name is in `used`, and the mean square of any other."""
    for spec in variances:
        old, new, sign = (spec.torch_key, spec.name, -1) if spec.name in used else (spec.name, spec.torch_key, 1)
        if old in moments:
            values = moments.pop(old).decode()
            if spec.mean_name in moments:
                values = add_mean_square(values, moments[spec.mean_name].decode(), sign)
            moments[new] = Encoded(FORMATS["fp32"], values)
