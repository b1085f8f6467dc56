"""The usual division of a model between Muon and AdamW."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from fused_optim.distributed import flat_buffers
from fused_optim.groups import Group

Selector = str | nn.Module | Tensor
ADAMW_EPS = 1e-8

_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED_CONVOLUTIONS)
# Classes of transformers that store (in, out), besides those that have `is_transposed`.
_TRANSPOSED_CLASS_NAMES = {"Conv1D", "Llama4TextExperts"}
# Bare parameters that are no linear maps: biases, tables such as a vision transformer's positions, and the decay
# rates and gains of state-space models (Mamba's A_log, S4's log_A_real and C, RWKV's time_decay).
_ELEMENTWISE_NAME = re.compile(
    r"bias|emb|pos|token|decay|(^|_)(logs?|dt|[Ll]ambda)(_|$)|^A_(real|imag)|^time_(first|faaaa)$"
)
_MODES = ("flatten", "flatten_transposed", "stack", "stack_transposed")


class DefaultLR(float):
    """The lr of an AdamW group for which the user gave none. FusedMuon replaces it with one that suits its own."""


def _find_output_head(model: nn.Module) -> nn.Module:
    if hasattr(model, "get_output_embeddings") and (head := model.get_output_embeddings()) is not None:  # type: ignore[operator]
        return head
    # Below an adapter, the last layer that is trained may be a hidden one. The head is then frozen, and still the last.
    return next((module for module in reversed(list(model.modules())) if isinstance(module, nn.Linear)), nn.Identity())


def _is_elementwise(name: str, module: nn.Module) -> bool:
    """Whether the parameter is a table, a gain or a set of filters, whose rows are not outputs of one linear map."""
    # A container's keys say nothing, as in LoRA's "lora_embedding_A.default".
    own_names = name.split(".")[-2 if isinstance(module, nn.ParameterDict | nn.ParameterList) else -1 :]
    if any(map(_ELEMENTWISE_NAME.search, own_names)) or type(module).__name__.endswith("Norm"):
        return True
    if isinstance(module, _CONVOLUTIONS):
        return module.groups == module.in_channels > 1
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _is_transposed(module: nn.Module) -> bool:
    has_listed_class = any(cls.__name__ in _TRANSPOSED_CLASS_NAMES for cls in type(module).__mro__)
    return has_listed_class or isinstance(module, _TRANSPOSED_CONVOLUTIONS) or vars(module).get("is_transposed") is True


def _select_matrix_mode(name: str, module: nn.Module, param: Tensor) -> str | None:
    """Returns the value of `as_matrices`, or None for AdamW."""
    if _is_elementwise(name, module) or param.is_complex() or sum(size > 1 for size in param.shape) < 2:
        return None
    suffix = "_transposed" if _is_transposed(module) else ""
    if isinstance(module, _CONVOLUTIONS) or param.dim() == 2:
        return "flatten" + suffix
    return "stack" + suffix if param.dim() == 3 and "expert" in name else None


def _select_params(model: nn.Module, selectors: Selector | Iterable[Selector], argument: str) -> list[Tensor]:
    """Raises for a selector that matches no parameter of `model`. `argument` names it in the error."""
    named_params, selected = list(model.named_parameters(remove_duplicate=False)), list[Tensor]()
    for selector in [selectors] if isinstance(selectors, Selector) else selectors:
        if isinstance(selector, str):
            matches = [param for name, param in named_params if fnmatchcase(f".{name}.", f"*.{selector}.*")]
        else:
            ids = set(map(id, selector.parameters() if isinstance(selector, nn.Module) else [selector]))
            matches = [param for _, param in named_params if id(param) in ids]
        if not matches:
            description = repr(selector) if isinstance(selector, str) else f"a {type(selector).__name__}"
            raise ValueError(f"{argument} has {description}, which matches no parameter of the model")
        selected += matches
    return selected


def muon_groups(
    model: nn.Module,
    *,
    head: Selector | Iterable[Selector] | None = None,
    exclude: Selector | Iterable[Selector] = (),
    **adamw: Any,
) -> list[Group]:
    """Groups for FusedMuon: hidden weights for Muon, and the embeddings, the output head and all vectors for AdamW.

    Convolutions are flattened, except for depthwise ones, which go to AdamW with the parameters of state-space models.
    A parameter of three dimensions counts as a stack of matrices if its name has "expert" in it, and goes to AdamW
    otherwise. Frozen parameters are left out, and so are groups that would be empty.

    Args:
        model: After any sharding, which replaces its parameters.
        head: The output layer or layers. By default it is `model.get_output_embeddings()`, or else the last Linear.
        exclude: More modules or parameters for AdamW, or their names, such as "router" or "layers.*.mlp.gate".
        **adamw: Settings of the AdamW group, such as its own `lr`. By default that is 3e-4, or the optimizer's if that
            is smaller or has `adjust_lr_fn="match_rms_adamw"`. Its eps is 1e-8. The optimizer's hold for the rest.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9))
        >>> [(group["use_muon"], len(group["params"])) for group in muon_groups(model, lr=3e-4)]
        [(True, 1), (False, 4)]
    """
    if flat_buffers.has_flattened_params(list(model.parameters())):
        raise ValueError(
            "Muon needs whole matrices, but FSDP1 or DeepSpeed has flattened the model's. Use FSDP2 or DDP"
        )
    modes: dict[Tensor, str | None] = {}
    for prefix, module in model.named_modules():
        for name, param in module.named_parameters(prefix, recurse=False):
            # A weight that is tied to an embedding stays with AdamW.
            modes[param] = modes.get(param, "any") and _select_matrix_mode(name, module, param)
    if head is None:
        head = [param for param in _find_output_head(model).parameters() if param in modes]
    modes |= dict.fromkeys(_select_params(model, head, "head") + _select_params(model, exclude, "exclude"))
    by_mode = defaultdict(list)
    for param, mode in modes.items():
        if param.requires_grad:
            by_mode[mode].append(param)
    settings: dict[str | None, Group] = {mode: {"use_muon": True, "as_matrices": mode} for mode in _MODES}
    settings[None] = {"use_muon": False, "lr": DefaultLR(3e-4), "eps": ADAMW_EPS, **adamw}
    return [{"params": by_mode[mode], **each} for mode, each in settings.items() if by_mode[mode]]
