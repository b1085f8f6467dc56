"""bitsandbytes.optim: each family of families.py, and its variants with fixed `optim_bits` or paged state."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from fused_optim.compat.bitsandbytes.base import Optimizer8bit
from fused_optim.compat.bitsandbytes.families import LAMB, LARS, SGD, Adagrad, Adam, AdamW, AdEMAMix, Lion, RMSprop
from fused_optim.compat.bitsandbytes.manager import GlobalOptimManager
from fused_optim.groups import Settings

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "AdEMAMix8bit",
    "AdEMAMix32bit",
    "Adagrad",
    "Adagrad8bit",
    "Adagrad32bit",
    "Adam",
    "Adam8bit",
    "Adam32bit",
    "AdamW",
    "AdamW8bit",
    "AdamW32bit",
    "GlobalOptimManager",
    "LAMB8bit",
    "LAMB32bit",
    "LARS8bit",
    "LARS32bit",
    "Lion",
    "Lion8bit",
    "Lion32bit",
    "PagedAdEMAMix",
    "PagedAdEMAMix8bit",
    "PagedAdEMAMix32bit",
    "PagedAdagrad",
    "PagedAdagrad8bit",
    "PagedAdagrad32bit",
    "PagedAdam",
    "PagedAdam8bit",
    "PagedAdam32bit",
    "PagedAdamW",
    "PagedAdamW8bit",
    "PagedAdamW32bit",
    "PagedLAMB",
    "PagedLAMB8bit",
    "PagedLAMB32bit",
    "PagedLARS",
    "PagedLARS8bit",
    "PagedLARS32bit",
    "PagedLion",
    "PagedLion8bit",
    "PagedLion32bit",
    "PagedRMSprop",
    "PagedRMSprop8bit",
    "PagedRMSprop32bit",
    "PagedSGD",
    "PagedSGD8bit",
    "PagedSGD32bit",
    "RMSprop",
    "RMSprop8bit",
    "RMSprop32bit",
    "SGD8bit",
    "SGD32bit",
]

_Variant = TypeVar("_Variant", bound=type[Optimizer8bit])


def _check_fixed_arguments(name: str, fixed: Settings, arguments: Settings) -> None:
    for key, value in arguments.items():
        if (expected := fixed.get("paged" if key == "is_paged" else key)) is not None and value != expected:
            raise ValueError(f"{name} always has {key}={expected}, so it cannot take {key}={value!r}")


def _create_signature(family: type[Optimizer8bit], fixed: Settings) -> inspect.Signature:
    """A variant keeps the fixed parameters that bitsandbytes' signature has, for callers that pass by position."""
    parameters = dict(inspect.signature(family.__init__).parameters)
    if "optim_bits" in fixed and family is Adagrad:
        parameters["optim_bits"] = parameters["optim_bits"].replace(default=fixed["optim_bits"])
    elif "optim_bits" in fixed and family not in (Adam, AdamW):
        del parameters["optim_bits"]
    if "paged" in fixed and family is not Adam:
        parameters.pop("is_paged", None)
    return inspect.Signature(list(parameters.values()), return_annotation=None)


def _bind_arguments(**fixed: Any) -> Callable[[_Variant], _Variant]:
    """Gives a class the constructor of its family, with these arguments fixed."""

    def decorate(variant: Any) -> Any:
        family, name = variant.__base__, variant.__name__
        signature = _create_signature(family, fixed)

        def construct(*args: Any, **kwargs: Any) -> None:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            options = bound.arguments.pop("options")
            _check_fixed_arguments(name, fixed, options)
            # bitsandbytes' 8-bit classes have optim_bits only as a positional placeholder, and accept only its default.
            if fixed.get("optim_bits") == 8 and (bits_parameter := signature.parameters.get("optim_bits")):
                bits = bound.arguments["optim_bits"]
                _check_fixed_arguments(name, fixed, {} if bits == bits_parameter.default else {"optim_bits": bits})
            family.__init__(**{**bound.arguments, **options, **fixed})

        construct.__signature__ = signature  # type: ignore[attr-defined]
        variant.__init__ = construct
        return variant

    return decorate


@_bind_arguments(optim_bits=8)
class Adam8bit(Adam):
    """`Adam` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class Adam32bit(Adam):
    """`Adam` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedAdam(Adam):
    """`Adam` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedAdam8bit(Adam):
    """`Adam` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedAdam32bit(Adam):
    """`Adam` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class AdamW8bit(AdamW):
    """`AdamW` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class AdamW32bit(AdamW):
    """`AdamW` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedAdamW(AdamW):
    """`AdamW` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedAdamW8bit(AdamW):
    """`AdamW` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedAdamW32bit(AdamW):
    """`AdamW` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class Lion8bit(Lion):
    """`Lion` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class Lion32bit(Lion):
    """`Lion` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedLion(Lion):
    """`Lion` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedLion8bit(Lion):
    """`Lion` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedLion32bit(Lion):
    """`Lion` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class SGD8bit(SGD):
    """`SGD` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class SGD32bit(SGD):
    """`SGD` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedSGD(SGD):
    """`SGD` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedSGD8bit(SGD):
    """`SGD` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedSGD32bit(SGD):
    """`SGD` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class RMSprop8bit(RMSprop):
    """`RMSprop` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class RMSprop32bit(RMSprop):
    """`RMSprop` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedRMSprop(RMSprop):
    """`RMSprop` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedRMSprop8bit(RMSprop):
    """`RMSprop` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedRMSprop32bit(RMSprop):
    """`RMSprop` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class Adagrad8bit(Adagrad):
    """`Adagrad` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class Adagrad32bit(Adagrad):
    """`Adagrad` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedAdagrad(Adagrad):
    """`Adagrad` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedAdagrad8bit(Adagrad):
    """`Adagrad` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedAdagrad32bit(Adagrad):
    """`Adagrad` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class LAMB8bit(LAMB):
    """`LAMB` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class LAMB32bit(LAMB):
    """`LAMB` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedLAMB(LAMB):
    """`LAMB` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedLAMB8bit(LAMB):
    """`LAMB` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedLAMB32bit(LAMB):
    """`LAMB` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class LARS8bit(LARS):
    """`LARS` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class LARS32bit(LARS):
    """`LARS` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedLARS(LARS):
    """`LARS` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedLARS8bit(LARS):
    """`LARS` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedLARS32bit(LARS):
    """`LARS` with 32-bit state in pinned host memory."""


@_bind_arguments(optim_bits=8)
class AdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` with 8-bit state."""


@_bind_arguments(optim_bits=32)
class AdEMAMix32bit(AdEMAMix):
    """`AdEMAMix` with 32-bit state."""


@_bind_arguments(paged=True)
class PagedAdEMAMix(AdEMAMix):
    """`AdEMAMix` with its state in pinned host memory."""


@_bind_arguments(optim_bits=8, paged=True)
class PagedAdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` with 8-bit state in pinned host memory."""


@_bind_arguments(optim_bits=32, paged=True)
class PagedAdEMAMix32bit(AdEMAMix):
    """`AdEMAMix` with 32-bit state in pinned host memory."""
