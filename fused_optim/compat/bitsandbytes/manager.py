"""Per-parameter overrides that are registered independently of any optimizer."""

import sys
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from fused_optim.groups import Group, Settings


class GlobalOptimManager:
    """Holds settings for single parameters. Every optimizer of this adapter reads them at each step."""

    _instance: ClassVar["GlobalOptimManager | None"] = None

    def __init__(self) -> None:
        raise RuntimeError("Call get_instance() instead")

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        """Returns the singleton."""
        if cls._instance is None:
            cls._instance = cls.__new__(cls)
            cls._instance.initialize()
        return cls._instance

    def initialize(self) -> None:
        """Clears all overrides."""
        self.pid2config: dict[int, Settings] = {}
        self.index2config: dict[tuple[int, int], Settings] = {}
        self.module_weight_config_triple: list[tuple[torch.nn.Module, str, Settings]] = []
        self.uses_config_override = False
        self._overridden: list[Tensor] = []  # Kept alive, so that their ids are not reused.

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Settings | None = None,
    ) -> None:
        """Overrides one setting of `parameters`, as `key` and `value`, or several, as `key_value_dict`."""
        if (key is None) == (key_value_dict is None):
            raise ValueError(f"pass exactly one of key and key_value_dict, not {key!r} and {key_value_dict!r}")
        self.uses_config_override = True
        for param in [parameters] if isinstance(parameters, Tensor) else parameters:
            self.pid2config.setdefault(id(param), {}).update({key: value} if key else key_value_dict or {})
            self._overridden.append(param)

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Keys the existing overrides by index, so that they survive replacing the tensors with device copies."""
        params = list(params)
        groups = params if params and isinstance(params[0], dict) else [{"params": params}]
        for group_index, group in enumerate(groups):
            for param_index, param in enumerate(group["params"]):
                if id(param) in self.pid2config:
                    self.index2config[group_index, param_index] = self.pid2config[id(param)]

    def register_module_override(self, module: torch.nn.Module, param_name: str, config: Settings) -> None:
        """Applies `config` to whichever tensor is the module's attribute `param_name` at the time of a step."""
        self.module_weight_config_triple.append((module, param_name, config))


def get_param_overrides(groups: list[Group]) -> dict[tuple[int, int], Settings]:
    """By (group index, param index). It also reads bitsandbytes' own manager, where its Embedding layers register."""
    managers = [GlobalOptimManager.get_instance()]
    if real_manager_class := getattr(sys.modules.get("bitsandbytes.optim"), "GlobalOptimManager", None):
        managers.insert(0, real_manager_class.get_instance())
    configs: dict[tuple[int, int], Settings] = {}
    for manager in managers:
        module_configs = manager.module_weight_config_triple
        by_param_id = {id(getattr(module, name)): config for module, name, config in module_configs}
        if not (by_param_id or manager.pid2config or manager.index2config):
            continue
        for group_index, group in enumerate(groups):
            for param_index, param in enumerate(group["params"]):
                by_index = manager.index2config.get((group_index, param_index))
                sources = (by_index, by_param_id.get(id(param)), manager.pid2config.get(id(param)))
                for config in filter(None, sources):
                    configs.setdefault((group_index, param_index), {}).update(config)
    return configs
