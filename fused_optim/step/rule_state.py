"""The `state` that a rule gets while it is traced."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

from fused_optim.matrix.dataflow import make_state
from fused_optim.state.spec import StateSpec
from mta.tracing import Granularity, Proxy, RuleError, broadcast_to

__tracebackhide__ = True  # A RuleError shows the user's line instead.


class RuleState:
    """Has an attribute for each declared state, and `step`. It records which of them the rule uses."""

    _specs: dict[str, StateSpec]
    _load: Callable[[str], Proxy]
    _values: dict[str, Proxy]
    step: Proxy

    def __init__(self, specs: dict[str, StateSpec], step: Proxy, load: Callable[[str], Proxy]) -> None:
        vars(self).update(_specs=specs, _load=load, _values={}, step=step)

    def __getattr__(self, name: str) -> Proxy:
        _check_declared(name, self._specs)
        if name not in self._values:
            is_shaped = self._specs[name].shape is not None
            self._values[name] = Proxy(make_state(name), True, Granularity.ELEMENT) if is_shaped else self._load(name)
        return self._values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":
            raise RuleError("the optimizer counts state.step itself, from 1")
        _check_declared(name, self._specs)
        self._values[name] = broadcast_to(value, self._specs[name].granularity)

    def __getitem__(self, name: str) -> Proxy:
        return self.step if name == "step" else self.__getattr__(name)

    __setitem__ = __setattr__

    def __len__(self) -> NoReturn:
        """Code from a torch optimizer asks this before it creates state. Any answer would skip or repeat that."""
        raise RuleError("state always exists, and starts as state_kinds says; use torch.where(state.step == 1, ...)")

    __iter__ = __len__

    def __contains__(self, _: str) -> NoReturn:
        self.__len__()


def get_accessed_values(state: RuleState) -> dict[str, Proxy]:
    """Returns the current value of each state that the rule has read or assigned."""
    return state._values


def _check_declared(name: str, declared: Collection[str]) -> None:
    if name not in declared:
        raise RuleError(f"state.{name} is not in state_kinds, which has: {', '.join(declared) or 'nothing'}")
