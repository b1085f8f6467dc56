"""Validates a whole checkpoint and converts it to an optimizer's state specs, without changing that optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from fused_optim.checkpoint import corruption, nesting, saved_groups, saved_state, shaped_state
from fused_optim.checkpoint.foreign import apex, bitsandbytes
from fused_optim.groups import Group, Overrides, get_first_device, split_by_overrides
from fused_optim.options.registry import LR
from fused_optim.rule import Rule
from fused_optim.state.global_state import get_global_state, parse_global_state
from fused_optim.state.param_registry import ParamInfo, ParamRegistry
from fused_optim.state.parsing import ParsedState
from fused_optim.state.shaped import has_shaped_state
from fused_optim.state.spec import State
from fused_optim.state.store import StateStore
from mta.runtime.launch import has_only_plain_tensors
from mta.runtime.tensors import unwrap_tensor

# Larger tensors share the checkpoint's memory until one side is written. Up to a page, a copy costs less than that.
_MAX_COPIED_SIZE = 1024


class LoadHooks(Protocol):
    """The options and extension points of FusedOptimizer that loading uses."""

    capturable: bool
    loads_placeholders: ClassVar[bool]

    def complete_saved_state(self, saved: State, group: Group, param: Tensor) -> State: ...
    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None: ...
    def fp32_weights(self, params: Iterable[Tensor] | None = None) -> list[Tensor]: ...


class LoadedCheckpoint(NamedTuple):
    """What replaces the optimizer's own attributes."""

    groups: list[Group]
    state: dict[Tensor, State]
    counters: dict[Tensor, State]
    overrides: Overrides


@torch.inference_mode(False)  # The state outlives that mode.
def load_checkpoint(
    store: StateStore, saved: dict[str, Any], rule: Rule, hooks: LoadHooks, has_import_hooks: bool
) -> LoadedCheckpoint:
    """Converts one parameter at a time. Raises if any part is corrupt or belongs to another optimizer."""
    store.wait_for_paged_state()
    registry = store.registry
    groups = _load_groups(registry, saved, rule)
    # JSON and torch.distributed.checkpoint turn a key into text.
    keys = {str(key): key for group in groups for key in group["params"]}
    by_key = {keys.get(key, key): entries for key, entries in saved["state"].items()}
    if unknown := by_key.keys() - keys.values():
        raise ValueError(
            f"the checkpoint has state for {', '.join(map(repr, unknown))}, which none of its groups lists"
        )
    result = LoadedCheckpoint(groups, defaultdict(dict), defaultdict(dict), dict(registry.overrides))
    pairs = zip(groups, registry.param_groups, strict=True)
    with_params = [group | {"params": live_group["params"]} for group, live_group in pairs]
    owners = shaped_state.find_owners(registry, with_params) if store.schema.shaped else {}
    for group, saved_group, live_group in zip(groups, saved["param_groups"], registry.param_groups, strict=True):
        params = live_group["params"]
        infos = list(registry.iter_param_infos([group | {"params": params}]))
        loaded = {} if has_import_hooks else _copy_small_states(store, infos, map(by_key.get, group["params"]))
        for index, (key, info) in enumerate(zip(group["params"], infos, strict=True)):
            if (entries := by_key.get(key)) and info.param not in loaded:
                info = info._replace(label=f"the checkpoint's state[{key!r}]")
                try:
                    loaded[info.param] = _load_state(
                        store, hooks, info, entries, saved_group, partial(apex.get_step, group, index), owners
                    )
                except (TypeError, ValueError) as error:
                    if "param_names" in live_group:
                        error.args = (f"{error} (that is the state of {live_group['param_names'][index]!r})",)
                    raise
        hooks.import_group(group, params, loaded)
        for info in infos:
            if (param := info.param) in loaded:
                result.state[param], result.counters[param] = store.split_entries(info, loaded[param])
        result.overrides.update({params[index]: changes for index, changes in group.pop("overrides")})
    for spec in rule.global_state:
        groups[0][spec.name] = value = parse_global_state(spec, groups, has_trained=bool(result.state))
        if math.isnan(value) and _has_finite_weights(hooks, registry.get_params()):
            raise ValueError(f"the checkpoint's groups are corrupt: their {spec.name!r} is NaN")
    get_global_state(rule.global_state, groups, get_first_device(registry.param_groups))
    return result


def _copy_small_states(store: StateStore, infos: list[ParamInfo], states: Iterable[Any]) -> dict[Tensor, State]:
    """Copies those that match their specs, with one check per spec. If that fails, `_load_state` reports where."""
    copies = {}
    for info, saved in zip(infos, states, strict=True):
        param, specs = info.param, info.layout.get_plain_specs(info.param)
        if not (saved and specs and param.is_cpu and param.numel() <= _MAX_COPIED_SIZE):
            continue
        if not has_only_plain_tensors((saved,), info.layout.keys):
            continue
        shape = param.shape
        if all(_is_plain_fp32(saved[spec.key], shape if spec.is_moment else spec.fixed_shape) for spec in specs):
            live_step = store.state.get(param, {}).get("step")
            is_live = type(live_step) is Tensor and live_step.is_set_to(saved["step"])  # Such tensors are kept.
            if not is_live and (count := saved["step"].item()) >= 0 and count.is_integer():
                copies[param] = {spec.key: saved[spec.key].clone() for spec in specs}
    for spec in store.schema.specs.values():
        tensors = [state[spec.key] for state in copies.values() if spec.key in state]
        if tensors and corruption.describe_invalid_values(_flatten_dense_tensors(tensors), spec):
            return {}
    return copies


def _is_plain_fp32(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.is_contiguous()
    if not (is_dense and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.shape == shape):
        return False
    return not tensor.requires_grad and tensor.untyped_storage().nbytes() >= tensor.nbytes + 4 * tensor.storage_offset()


def _load_groups(registry: ParamRegistry, saved: dict[str, Any], rule: Rule) -> list[Group]:
    if not isinstance(saved.get("state"), dict) or not isinstance(saved.get("param_groups"), list | tuple):
        raise ValueError(f"a checkpoint has 'state' and 'param_groups'; this one has {', '.join(map(repr, saved))}")
    if (count := len(saved["param_groups"])) != len(registry.param_groups):
        raise ValueError(f"the checkpoint has {count} groups; the optimizer has {len(registry.param_groups)}")
    is_foreign = any(isinstance(x, dict) and bitsandbytes.is_from_bitsandbytes(x) for x in saved["state"].values())
    groups, global_names = [], [spec.name for spec in rule.global_state]
    setting_names = {*rule.keywords, *rule.option_schema.specs}
    for index, (saved_group, live_group) in enumerate(zip(saved["param_groups"], registry.get_groups(), strict=True)):
        live_group = {key: value for key, value in live_group.items() if key not in global_names}
        saved_group = bitsandbytes.translate_group(saved_group, live_group) if is_foreign else saved_group
        label = f"the checkpoint's param_groups[{index}]"
        groups.append(saved_groups.load_group(saved_group, live_group, label))
        for _, _, settings in split_by_overrides(groups[-1]):
            registry.get_layouts(settings)  # This checks the types of all settings but lr.
            if settings["lr"] is not None:  # A scheduler may set it later.
                LR.check(LR.normalize(settings["lr"]), overshoot=None)
            corruption.check_no_nan({name: settings[name] for name in settings.keys() & setting_names}, label)
    return groups


def _load_state(
    store: StateStore,
    hooks: LoadHooks,
    info: ParamInfo,
    saved: State,
    saved_group: Group,
    get_group_step: Callable[[], Any],
    owners: dict[int, int],
) -> State:
    """Returns the parameter's new entries. `get_group_step` gives the count that its group holds for it, if any."""
    param, layout, label = info
    if isinstance(saved, saved_state.DeferredState):
        saved = saved.read(param)
    if not isinstance(saved, dict):
        raise TypeError(f"{label} is a {type(saved).__name__}, not a dict")
    saved = hooks.complete_saved_state(nesting.flatten_moments(saved, store.schema, label), saved_group, param)
    values, (saved, shaped) = list(saved.values()), shaped_state.split_entries(saved, store.schema)
    parsed = store.parse_saved(saved, param, label)
    saved_state.check_complete(parsed, saved, saved_group, store.schema, info)
    step = parsed.rest["step"] if "step" in parsed.rest else get_group_step()
    count = _infer_step(parsed, info, hooks) if step is None else saved_state.parse_step(step, label)
    parsed.rest["step"] = step if type(step) is Tensor else count  # A CUDA graph may hold a live tensor's address.
    # A CUDA graph would write shared memory without torch copying it first. So memory is shared only if neither
    # optimizer can have a graph. Our checkpoints do not record `capturable`, but then their lr is on the GPU.
    if not (hooks.capturable or saved_group.get("capturable") or getattr(saved_group.get("lr"), "is_cuda", False)):
        parsed.checkpoint_values = [*values, *saved.get(bitsandbytes.NESTED_KEY, {}).values()]
    problem = None if hooks.loads_placeholders else corruption.find_corruption(parsed, info, store.schema)
    if has_shaped_state(info) and (shaped or count):
        holders = parsed.checkpoint_values or ()
        shaped, shaped_problem = shaped_state.import_shaped_state(shaped, info, store.schema, owners, holders)
        problem = problem or shaped_problem
    else:
        shaped = {}  # The rule does not use it with these settings.
    if problem and _has_finite_weights(hooks, [param]):  # A run that has diverged can load its own checkpoint.
        raise ValueError(f"{label} is corrupt: {problem}")
    entries = store.build_entries(info, parsed) | shaped
    # The model may be loaded after the optimizer, so a missing copy of the weight is created by the next step.
    missing = {spec.key for spec in layout.specs if spec.kind.starts_from_weight} - parsed.moments.keys()
    return {key: value for key, value in entries.items() if key not in missing}


def _infer_step(parsed: ParsedState, info: ParamInfo, hooks: LoadHooks) -> int:
    """Some optimizers keep no count. SGD only needs to know whether it has stepped, which its buffer shows."""
    if not info.layout.reads_step or any(spec.restarts_count for spec in info.layout.specs):
        return int(bool(parsed.moments))
    if not hooks.loads_placeholders:
        raise ValueError(f"{info.label} lacks 'step', and so does its group")
    return 0


def _has_finite_weights(hooks: LoadHooks, params: list[Tensor]) -> bool:
    return all(unwrap_tensor(hooks.fp32_weights([param])[0], "a parameter").isfinite().all() for param in params)
