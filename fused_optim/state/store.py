"""Creates, converts and reads the state of all of an optimizer's parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from fused_optim.distributed.dtensors import wrap_as_dtensor
from fused_optim.groups import split_by_overrides
from fused_optim.offload import pinned_memory
from fused_optim.state.allocation import StateAllocator
from fused_optim.state.conversion import convert_to_entries, convert_to_view, drop_stale_masters, reuse_moment_tensors
from fused_optim.state.param_registry import ParamInfo, ParamRegistry
from fused_optim.state.parsing import ParsedState, check_required_moments, parse_state
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import State, StateSpec
from fused_optim.state.variance import convert_variances
from fused_optim.streams import record_current_stream
from mta.runtime.launch import run_uninterrupted
from mta.runtime.tensors import unwrap_tensor


class StateHooks(Protocol):
    """The extension points of FusedOptimizer that the store uses."""

    counter_keys: ClassVar[tuple[str, ...]]

    def prepare_state(self, members: list[ParamInfo]) -> None: ...
    def is_saved_form(self, state: State) -> bool: ...


@dataclass
class StateStore:
    """The state of one optimizer. It shares that optimizer's dicts, and changes them in place."""

    registry: ParamRegistry
    state: dict[Tensor, State]
    counters: dict[Tensor, State]
    """Holds the step counts and other scalars. It is `state` itself unless the optimizer has `counter_keys`."""
    schema: StateSchema
    hooks: StateHooks
    parse_saved: Callable[[State, Tensor, str], ParsedState]
    """Takes a checkpoint's entry, its parameter, and a label for errors."""

    def wait_for_paged_state(self, infos: Iterable[ParamInfo] | None = None) -> None:
        """Waits until no kernel writes the paged state of `infos`, or any, so that the host may read it."""
        if infos is not None:
            pinned_memory.wait_for_paged_state(info.param for info in infos if info.layout.is_paged)
            return
        for group in self.registry.get_groups():
            if any(settings["paged"] for _, _, settings in split_by_overrides(group)):
                pinned_memory.wait_for_paged_state(group["params"])

    def get_entries(self, param: Tensor) -> State:
        """Returns the parameter's codes, scales and counters under their checkpoint keys."""
        return convert_to_entries(self.state.get(param, {}) | self.counters.get(param, {}), self.schema)

    def parse(self, param: Tensor, moments: Sequence[StateSpec], label: str) -> ParsedState:
        """Validates the parameter's live master and `moments`."""
        if not (entries := self.get_entries(param)):
            return ParsedState()
        if self.hooks.is_saved_form(entries):
            return self.parse_saved(entries, param, label)
        if moments and self.schema.variances:
            moments = self.schema.moments  # One moment may have to be computed from two others.
        return parse_state(drop_stale_masters(entries, param), unwrap_tensor(param, label), self.schema, moments, label)

    def build_entries(self, info: ParamInfo, source: ParsedState) -> State:
        """Converts `source` to the parameter's specs. The live state does not change."""
        convert_variances(source.moments, self.schema.variances, [spec.name for spec in info.layout.specs])
        return StateAllocator(info, self.schema, self.get_entries(info.param), source).build_entries()

    def split_entries(self, info: ParamInfo, entries: State) -> tuple[State, State]:
        """Returns the dict for `state`, and the one for `counters` if those are separate."""
        is_paged = info.layout.is_paged and info.param.is_cuda and any(spec.is_paged for spec in info.specs)
        view = convert_to_view(entries, self.schema, info.param.device if is_paged else None)
        return view, {key: view.pop(key) for key in self.hooks.counter_keys if key in view}

    @torch.inference_mode(False)  # The state outlives that mode.
    def ensure_state(self, infos: list[ParamInfo]) -> None:
        """Creates state that is missing, and converts or moves state that does not match its specs."""
        self.hooks.prepare_state(infos)
        self.wait_for_paged_state(infos)
        sources = [None if self._is_new_and_plain(info) else self._parse_required_moments(info) for info in infos[::-1]]
        for info in infos:  # All are valid. Each old state is freed as soon as its replacement exists.
            if source := sources.pop():
                self.replace_state(info.param, *self.split_entries(info, self.build_entries(info, source)))
                continue
            param, state = info.param, self.state[info.param]
            for spec in info.layout.specs:
                state[spec.key] = torch.zeros_like(param) if spec.is_moment else param.new_zeros(spec.fixed_shape)

    def _is_new_and_plain(self, info: ParamInfo) -> bool:
        param, layout, _ = info
        is_new = self.counters is self.state and not (self.state and self.state.get(param))  # Hashing is slow.
        return is_new and layout.starts_at_zero and layout.get_plain_specs(param) is not None

    def _parse_required_moments(self, info: ParamInfo) -> ParsedState:
        """A moment that the user has deleted restarts, but one that a checkpoint lacks has been lost."""
        parsed = self.parse(info.param, info.layout.moments, info.label)
        if (state := self.state.get(info.param)) and self.hooks.is_saved_form(state):
            check_required_moments(parsed, state, self.schema, info.layout.moments, info.label)
        return parsed

    def replace_state(self, param: Tensor, view: State, counters: State) -> None:
        """Takes the result of `split_entries`. It updates the dicts in place, since a trainer may hold them."""
        record_current_stream(self.get_entries(param).values())  # The conversion may still be reading them.
        live, live_counters = self.state[param], self.counters[param]
        old_view = dict(live)
        run_uninterrupted(
            [live.clear, live_counters.clear, partial(live.update, view), partial(live_counters.update, counters)]
        )
        reuse_moment_tensors(old_view, live)

    def decode_moments(self, param: Tensor) -> dict[str, Tensor]:
        """Returns fp32 copies of a parameter's moments, under torch's names."""
        (info,) = self.registry.find_params(param)
        self.wait_for_paged_state([info])
        parsed = self.parse(param, self.schema.moments, info.label)
        moments = {name: moment.to(param.device) for name, moment in parsed.moments.items()}
        convert_variances(moments, self.schema.variances, ())
        state, shaped = self.state.get(param, {}), self.schema.shaped.moments if self.schema.shaped else ()
        return {name: wrap_as_dtensor(moment.decode(), param) for name, moment in moments.items()} | {
            spec.name: torch.empty_like(state[spec.name], dtype=torch.float32).copy_(state[spec.name])
            for spec in shaped
            if spec.kind.sign and spec.name in state
        }

    def export_entries(self) -> dict[Tensor, State]:
        """Returns a copy of `state` that holds only plain tensors, for pickling."""
        self.wait_for_paged_state()
        views = {param: view for param, view in self.state.items() if isinstance(view, dict)}
        return defaultdict(
            dict, self.state | {key: convert_to_entries(view, self.schema) for key, view in views.items()}
        )

    def restore_views(self, migrate_keys: Callable[[State, StateSchema], State]) -> None:
        """Converts `state` back after it was unpickled from `export_entries`."""
        for param, entries in self.state.items():
            if isinstance(entries, dict) and not self.hooks.is_saved_form(
                migrated := migrate_keys(entries, self.schema)
            ):
                self.state[param] = convert_to_view(migrated, self.schema)
