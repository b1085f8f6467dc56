"""Lists an optimizer's parameters, each with the settings and the state layout that hold for it."""

import contextlib
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim.groups import Group, Overrides, Settings, attach_overrides, iter_params, split_by_overrides
from fused_optim.state.layout import Specs, StateLayout
from mta.formats.registry import PLAIN_FORMATS
from mta.runtime.tensors import is_dtensor
from mta.tracing import select_variant

_PARAMETER_LABEL = re.compile(r"(param_groups\[(\d+)\]\['params'\]\[(\d+)\])")


class ParamInfo(NamedTuple):
    """A parameter, the layout of its state, and the label by which errors name that state."""

    param: Tensor
    layout: StateLayout
    label: str

    @property
    def specs(self) -> Specs:
        """Raises TypeError if no step takes the parameter's dtype."""
        return self.layout.get_specs(self.param)


@dataclass
class ParamRegistry:
    """The parameters of one optimizer. It shares that optimizer's containers, and changes them in place."""

    param_groups: list[Group]
    overrides: Overrides
    """These are not in the groups, because a trainer may rearrange or overwrite the groups' lists and keys."""
    indices: dict[int, tuple[int, int]]
    """The last known group index and index of each parameter, by its id."""
    get_layouts: Callable[[Settings], tuple[StateLayout, ...]]
    """Returns those of each variant of the rule. It raises for a setting of the wrong type."""

    def get_params(self) -> list[Tensor]:
        """Returns all parameters, in the order of the groups."""
        return list(iter_params(self.param_groups))

    def get_groups(self) -> list[Group]:
        """Returns the groups with their overrides attached. They may be copies, so do not change them."""
        return attach_overrides(self.param_groups, self.overrides)

    def iter_param_infos(self, groups: list[Group] | None = None) -> Iterator[ParamInfo]:
        """Yields every parameter of `groups`, which by default are the optimizer's own."""
        for group_index, group in enumerate(self.get_groups() if groups is None else groups):
            for start, end, settings in split_by_overrides(group):
                layouts = self.get_layouts(settings)
                for index, param in enumerate(group["params"][start:end], start):
                    yield make_param_info(param, layouts, group_index, index)

    def find_params(self, params: Iterable[Tensor] | None) -> list[ParamInfo]:
        """Looks up `params`, or all parameters. A tensor that is in no group raises ValueError."""
        if params is None:
            return list(self.iter_param_infos())
        infos = []
        for param in _as_iterable(params):
            group_index, index = self._find_indices(param)
            layouts = self.get_layouts(self.param_groups[group_index] | self.overrides.get(param, {}))
            infos.append(make_param_info(param, layouts, group_index, index))
        return infos

    def _find_indices(self, param: Tensor) -> tuple[int, int]:
        """Trainers edit the groups, so cached indices are verified."""
        with contextlib.suppress(LookupError):
            group_index, index = self.indices[id(param)]
            if self.param_groups[group_index]["params"][index] is param:
                return group_index, index
        self.indices.clear()
        for group_index, group in enumerate(self.param_groups):
            self.indices.update({id(each): (group_index, index) for index, each in enumerate(group["params"])})
        if id(param) not in self.indices:
            raise ValueError(f"this tensor of shape {tuple(param.shape)} is not a parameter of this optimizer")
        return self.indices[id(param)]

    def set_overrides(self, params: Tensor | Iterable[Tensor], settings: Settings) -> None:
        """Adds `settings` to the overrides of `params`, or removes their overrides if `settings` is empty."""
        if not settings:
            for param in _as_iterable(params):
                self.overrides.pop(param, None)
            return
        changed = {param: self.overrides.get(param, {}) | settings for param in _as_iterable(params)}
        for param, changes in changed.items():
            self.get_layouts(self.param_groups[self._find_indices(param)[0]] | changes)
        self.overrides.update(changed)

    def check_overridden_params(self, params_with_state: Container[Tensor]) -> None:
        """Raises if a parameter has left the groups before its override was ever used."""
        unused = {id(param) for param in self.overrides if param not in params_with_state}
        if unused and unused.difference(map(id, self.get_params())):
            raise ValueError(
                "a parameter with an override is no longer in any group. DeepSpeed and Accelerate's FSDP2 replace "
                "the parameters: give such parameters a group of their own, or remove it with override(param)"
            )

    @contextlib.contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Applies `add_param_names` to an error that is raised inside it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            self.add_param_names(error)
            raise

    def add_param_names(self, error: Exception) -> None:
        """Adds the name of each parameter that `error` mentions, if the user gave names."""
        for label, group_index, index in dict.fromkeys(_PARAMETER_LABEL.findall(str(error))):
            if names := self.param_groups[int(group_index)].get("param_names", ())[int(index) :]:
                error.args = (f"{error} ({label} is {names[0]!r})",)


def make_param_info(param: Tensor, layouts: tuple[StateLayout, ...], group_index: int, index: int) -> ParamInfo:
    """`layouts` are those of each variant of the rule."""
    layout = layouts[0] if len(layouts) == 2 and layouts[0] is layouts[1] else select_variant(layouts, param.dim())
    return ParamInfo(param, layout, f"state[param_groups[{group_index}]['params'][{index}]]")


def is_trainable(param: Tensor) -> bool:
    """False for what a group may list but no step takes: integers, fp64, and other libraries' frozen wrappers."""
    is_wrapper = type(param).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_dtensor(param)
    return (param.dtype in PLAIN_FORMATS or param.dtype == torch.complex64) and (param.requires_grad or not is_wrapper)


def _as_iterable(params: Tensor | Iterable[Tensor]) -> Iterable[Tensor]:
    return [params] if isinstance(params, Tensor) else params
