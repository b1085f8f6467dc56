"""The base class of all optimizers."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.callbacks import AFTER_CONSTRUCTION, run_callbacks
from fused_optim.checkpoint import nesting, saved_state
from fused_optim.checkpoint.foreign import apex
from fused_optim.checkpoint.load import load_checkpoint
from fused_optim.checkpoint.save import save_checkpoint
from fused_optim.constructor import bind_arguments, make_signature
from fused_optim.cuda_graphs import move_lr_to_device
from fused_optim.distributed import sharding
from fused_optim.groups import Group, Overrides, Settings, check_unique_params, get_first_device, iter_params
from fused_optim.options.aliases import Aliases, make_fixed_aliases, resolve_aliases
from fused_optim.options.norms import TRACK_NORMS, ParamNorms
from fused_optim.options.registry import GROUP_OVERSHOOT, LR, OPTIMIZER_DEFAULTS
from fused_optim.options.skipping import SKIP_NONFINITE_TENSORS
from fused_optim.options.spec import OptionSpec
from fused_optim.patching import check_caller_is_patched
from fused_optim.rule import Rule, StateKind, get_rule
from fused_optim.state import ema, masters
from fused_optim.state.global_state import get_global_state
from fused_optim.state.param_registry import ParamInfo, ParamRegistry
from fused_optim.state.parsing import ParsedState
from fused_optim.state.schema import StateNaming
from fused_optim.state.spec import State
from fused_optim.state.store import StateStore
from fused_optim.state.weight_swap import check_model_uses_params, publish_weights
from fused_optim.step.backward.bucket_scheduler import BucketScheduler
from fused_optim.step.executor import StepExecutor
from fused_optim.step.hooks import wrap_step
from fused_optim.step.inputs import STEP_INPUTS
from fused_optim.step.reduction_scope import check_sharded_over
from fused_optim.streams import synchronize_current_streams

Closure = Callable[[], Any] | None

# The key of our load hook, and the key under which that hook passes its result to `__setstate__`.
_LOAD_KEY: Any = "fused_optim"
# A pickle holds these besides the defaults, the groups and the state.
_PICKLED = (
    *OPTIMIZER_DEFAULTS,
    "reshardable_state_dict",
    "set_grad_none",
    "param_overrides",
    "_setting_keys",
    "_repeated",
)


class FusedOptimizer(torch.optim.Optimizer):
    """A torch optimizer whose step is a few fused kernels, on the CPU and on CUDA.

    A subclass gives `state_kinds` and `rule`, as docs/custom-rules.md explains. It gets its constructor, weight decay,
    state formats, master weights, clipping, skipping, sharding and checkpoints from this class. One that imitates
    another library also uses the extension points, which docs/extending.md lists.

    Args:
        params: Parameters, or dicts that define groups, as for any torch optimizer.
        *hyperparameters: Values for the rule's keywords, in their order. A subclass with a constructor of its own
            passes one dict instead, with every setting that its groups have, `lr` among them.
        **options: The rule's keywords by name; `lr`, `weight_decay`, `decoupled_weight_decay` and `maximize`; and the
            options of a group and of the whole optimizer, which docs/api.md lists.

    Example:
        >>> class Signum(FusedOptimizer):
        ...     state_kinds = {"exp_avg": "signed"}
        ...
        ...     @staticmethod
        ...     def rule(grad, param, state, *, lr=1e-3, momentum=0.9):
        ...         state.exp_avg.lerp_(grad, 1 - momentum)
        ...         return torch.sign(state.exp_avg)
        >>> weight = torch.zeros(2)
        >>> weight.grad = torch.tensor([3.0, -5.0])
        >>> Signum([weight], lr=0.5).step()
        >>> weight
        tensor([-0.5000,  0.5000])
    """

    state_kinds: ClassVar[Mapping[str, str | StateKind]] = {}
    """The kind of each state, by its name, such as "signed" or "positive". docs/custom-rules.md lists them."""
    rule: ClassVar[Callable[..., Any]]
    """A static method `rule(grad, param, state, *, settings...)`. The weight moves by -lr times what it returns."""
    step_inputs: ClassVar[Mapping[str, torch.dtype]] = {}
    """The keywords of the rule that `step` takes, as tensors with a value per index of the first dimension."""
    decouples_weight_decay: ClassVar[bool] = True
    """If false, the decay is added to the gradient. A group's "decoupled_weight_decay" takes precedence."""
    takes_sparse_gradients: ClassVar[bool] = False
    """If true, a sparse gradient gives the step that its dense form would. Otherwise it raises."""
    sparse_moment: ClassVar[str | None] = None
    """A moment that keeps a row moving after its gradient. It is a sparse tensor while the gradients are sparse."""

    option_specs: ClassVar[tuple[OptionSpec, ...]] = ()
    """The types and ranges of its own settings. They add to, or replace, those of its bases and the shared ones."""
    aliases: ClassVar[Aliases] = make_fixed_aliases(differentiable=False)
    """Keys that a group may be given but does not keep, each with the settings that it stands for."""
    spanning_options: ClassVar[tuple[str, ...]] = (*OPTIMIZER_DEFAULTS, "set_grad_none")
    """Attributes that hold for all groups. A group may repeat their values, but not differ."""
    state_naming: ClassVar[StateNaming] = StateNaming()
    """Gives the keys of a parameter's state."""
    counter_keys: ClassVar[tuple[str, ...]] = ()
    """Scalars, such as "step", that are kept in `state_store.counters` and do not show in `state`."""
    lr_dtype: ClassVar[torch.dtype] = torch.float64
    """The dtype of the tensor that holds lr with `capturable=True`."""
    loads_placeholders: ClassVar[bool] = False
    """Whether a checkpoint may hold NaN and lack its step counts, for a trainer that fills the state after loading."""

    max_grad_norm: float | None
    skip_nonfinite: bool
    capturable: bool
    sharded_over: Any
    set_grad_none = True
    reshardable_state_dict: bool
    """Set it to exchange torch.distributed checkpoints of quantized state between plain and sharded parameters."""
    grad_norm: Tensor | None
    """The norm of the last step's gradients, unscaled and before clipping, if that step measured it."""
    step_skipped: Tensor | None
    """Whether the last step was skipped, if it could have been."""

    param_overrides: Overrides
    """The settings of single parameters. Change them with `override`."""
    step_executor: StepExecutor

    _repeated: Settings
    """The value of each spanning option when a group last repeated it."""
    _bucket_scheduler: BucketScheduler | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        has_constructor = cls.__init__ is not FusedOptimizer.__init__
        function = getattr(cls, "rule", None)
        # Tools that read a constructor's arguments then see the rule's.
        signature = None if has_constructor or not callable(function) else make_signature(function, cls.step_inputs)
        cls.__signature__ = signature  # type: ignore[attr-defined]

    def __init__(self, params: ParamsT, *hyperparameters: Any, **options: Any) -> None:
        defaults, optimizer_options = bind_arguments(type(self), self._rule, hyperparameters, options)
        check_sharded_over(optimizer_options["sharded_over"])
        self.__dict__.update(optimizer_options, reshardable_state_dict=False, param_overrides={}, _repeated={})
        self._setting_keys = tuple(defaults)
        self.set_grad_none = self.set_grad_none  # A copy has it as an attribute of the instance.
        self._counters: dict[Tensor, State] = defaultdict(dict)
        self._init_transient_attributes([])
        self.check_settings(defaults, overshoot=0)
        super().__init__(params, defaults)
        self._register_load_hook()

    def _init_transient_attributes(self, groups: list[Group]) -> None:
        """Sets those that a pickle omits."""
        self.grad_norm = self.step_skipped = self._bucket_scheduler = None
        self._param_indices: dict[int, tuple[int, int]] = {}
        self.step_executor = StepExecutor(self._setting_keys, groups)
        run_callbacks(AFTER_CONSTRUCTION, self)

    @property
    def _rule(self) -> Rule:
        return get_rule(type(self))

    # Users and trainers assign new objects to `state` and `param_groups`, so these views are made at each use.

    @property
    def roster(self) -> ParamRegistry:
        """The parameters, each with its settings and the layout of its state."""
        get_layouts = partial(self.step_executor.partitioner.get_layouts, self)
        return ParamRegistry(self.param_groups, self.param_overrides, self._param_indices, get_layouts)

    @property
    def state_store(self) -> StateStore:
        """Creates, converts and reads the state."""
        return StateStore(self.roster, self.state, self.step_counters, self._rule.state_schema, self, self._parse_saved)

    @property
    def step_counters(self) -> dict[Tensor, State]:
        """Holds each parameter's step count. It is `state` itself unless the class has `counter_keys`."""
        return self._counters if self.counter_keys else self.state

    def get_param_indices(self) -> dict[Tensor, int]:
        """The index of each parameter over all groups. Inside a ZeroRedundancyOptimizer, it is that of the wrapper."""
        groups = (self.step_executor.reduction_scope.get_wrapper() or self).param_groups
        return {param: index for index, param in enumerate(iter_params(groups))}

    # Groups and settings

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as in torch. If its settings are invalid, the optimizer stays as it was."""
        super().add_param_group(param_group)
        try:
            self.take_stray_options(param_group)
            settings = self._rule.option_schema.normalize({key: param_group[key] for key in self._setting_keys})
            was_scheduled = "initial_lr" in param_group
            self.check_settings(settings, math.inf if was_scheduled else GROUP_OVERSHOOT)
            check_unique_params(param_group, len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        param_group.update(settings)
        self.step_executor.reduction_scope.original_params.add(param_group["params"])
        if self.capturable:
            move_lr_to_device(param_group, self.lr_dtype)
        get_global_state(self._rule.global_state, self.param_groups, get_first_device(self.param_groups))

    def override(self, params: Tensor | Iterable[Tensor], **settings: Any) -> None:
        """Gives single parameters settings of their own, which schedulers do not change.

        Args:
            params: One or several parameters of this optimizer.
            **settings: Any settings of a group. Without any, the overrides of `params` are removed.
        """
        renames = {name: alias for name, alias in self.aliases.items() if isinstance(alias, str)}
        settings = self._rule.option_schema.normalize({renames.get(key, key): x for key, x in settings.items()})
        if unknown := settings.keys() - set(self._setting_keys):
            raise TypeError(f"{', '.join(sorted(unknown))} cannot be set for a parameter of {type(self).__name__}")
        self._rule.option_schema.check(settings, GROUP_OVERSHOOT)
        LR.check(settings.get("lr", 0.0), GROUP_OVERSHOOT)  # No scheduler would replace an override of None.
        self.roster.set_overrides(params, settings)

    def take_stray_options(self, group: Group) -> None:
        """Resolves the aliases in a group, and raises if it contradicts a spanning option. Each step does this."""
        resolve_aliases(group, self.aliases)
        for key in group.keys() & self.spanning_options:
            # A subclass may keep the option in `defaults`, with a value that its attribute translates.
            value, own = group[key], self.defaults[key] if key in self.defaults else getattr(self, key)
            if value is own or value == own:
                self._repeated[key] = value
            # A group that still has the value which it once repeated has not changed; the attribute has, and applies.
            elif key not in self._repeated or value != self._repeated[key]:
                raise ValueError(
                    f"a group has {key}={value!r}, but that option spans all groups, and the optimizer has {own!r}. "
                    "Take it out of the group, and pass it to the constructor"
                )

    # The step

    profile_hook_step = staticmethod(wrap_step)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drops the gradients, or zeroes them if `set_to_none` is False. Its default is `set_grad_none`."""
        set_to_none = self.set_grad_none if set_to_none is None else set_to_none
        if self._bucket_scheduler:
            self._bucket_scheduler.discard_step(set_to_none)
        super().zero_grad(set_to_none)

    def step(self, closure: Closure = None, **inputs: Tensor) -> Any:
        """Updates every parameter that has a gradient. Returns what `closure`, which recomputes the loss, returned."""
        return self.take_step(closure, {STEP_INPUTS: inputs} if inputs else {})

    @torch._disable_dynamo
    def take_step(self, closure: Closure, gate: Settings) -> Any:
        """The body of `step`, without torch's hooks around it.

        Args:
            closure: As for `step`.
            gate: What scales or skips this step. "grad_scale" multiplies the gradients as they are read, "loss_scale"
                divides them in memory, and a "found_inf" that is not zero skips the step.
        """
        executor, loss = self.step_executor, None
        executor.check_weights_not_swapped("take a step")
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._bucket_scheduler:
            self._bucket_scheduler.finish_step(gate)
        else:
            step = executor.begin_step(self, gate)
            executor.update_params(step)
            executor.end_step(step)
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """torch's GradScaler reads this, and if it is true leaves unscaling and skipping to the step."""
        return self.step_executor.loss_scaling.supports_amp_scaling(self.param_groups, self.capturable)

    # Stepping in backward

    def step_in_backward(
        self, enabled: bool = True, *, bucket_bytes: int | None = None, defer: Tensor | Iterable[Tensor] = ()
    ) -> None:
        """From now on, backward updates each parameter once its gradient is complete, and frees that gradient.

        The loop still calls `step()`, which ends the iteration. docs/backward.md lists what raises.

        Args:
            enabled: False returns to ordinary steps.
            bucket_bytes: Gradients wait until they have this size together. The default is 1/32 of all, or 1 MiB.
            defer: Parameters that keep their gradients until `step()`, because one backward adds to them several times.
        """
        if previous := self._bucket_scheduler:
            previous.check_idle()
        scheduler = BucketScheduler(self, self.step_executor, bucket_bytes, defer, previous) if enabled else None
        if previous:
            previous.detach()
        self._bucket_scheduler = scheduler
        if scheduler:
            scheduler.attach()

    @property
    def steps_in_backward(self) -> bool:
        """Whether `step_in_backward` is on."""
        return self._bucket_scheduler is not None

    @contextmanager
    def accumulate(self, enabled: bool = True) -> Iterator[None]:
        """A backward inside this block only adds to the gradients. Without `step_in_backward`, every backward does."""
        with self._bucket_scheduler.pause() if self._bucket_scheduler and enabled else nullcontext():
            yield

    # Moments and weights

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Copies of a parameter's moments in fp32, by name, whatever their format. Empty before its first step."""
        return self.state_store.decode_moments(param)

    def fp32_weights(self, params: Iterable[Tensor] | None = None) -> list[Tensor]:
        """Copies of the weights in full precision: of `params`, or of all in the order of the groups.

        A frozen weight of a kind that cannot be trained, such as a packed 4-bit one, is copied as it is.
        """
        return masters.get_fp32_weights(self.state_store, self.roster.find_params(params))

    def load_fp32_weights(self, values: Iterable[Tensor], params: Iterable[Tensor] | None = None) -> None:
        """Sets the weights and their masters to `values`: of `params`, or of all in the order of the groups."""
        self.step_executor.check_weights_not_swapped("load weights")
        infos = self.roster.find_params(params)
        values = masters.validate_weights(values, infos)
        with publish_weights(self, [info.param for info in infos]):
            masters.load_fp32_weights(self.state_store, infos, values)

    def ema_weights(self, params: Iterable[Tensor] | None = None) -> list[Tensor]:
        """Copies in fp32 of the averages that `ema_decay` keeps: of `params`, or of all in the order of the groups.

        A parameter that has no average, such as a frozen one, gives its weight.
        """
        store = self._prepare_ema()
        return [
            self.fp32_weights([info.param])[0] if (average := ema.decode_ema(store, info)) is None else average
            for info in self.roster.find_params(params)
        ]

    @contextmanager
    def use_ema(self) -> Iterator[None]:
        """Inside this block, the weights and their masters are their averages. Afterwards they are exactly as before.

        It keeps a copy of them meanwhile. With sharded weights, enter it on every rank.
        """
        executor, store, params = self.step_executor, self._prepare_ema(), self.roster.get_params()
        check_model_uses_params(executor.reduction_scope.original_params, self.param_groups, "use_ema")
        with publish_weights(self, params), ExitStack() as cleanup:
            cleanup.callback(setattr, executor, "are_weights_swapped", executor.are_weights_swapped)
            with publish_weights(self, params):
                cleanup.enter_context(ema.swap_in_ema(store))
            executor.are_weights_swapped = True
            yield

    def ema_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the averaged weights. With sharded weights, call it on every rank."""
        with self.use_ema():
            return copy.deepcopy(model.state_dict())

    def _prepare_ema(self) -> StateStore:
        ema.check_has_ema(store := self.state_store)
        if not self.step_executor.has_stepped:
            masters.reset_weight_copies(store, store.registry.iter_param_infos())
        return store

    def param_norms(self) -> ParamNorms | None:
        """The norms of each gradient, update and weight of the last step, for the groups that had `track_norms` on.

        None if no group had. The tensors are on the parameters' device, and the host does not wait for them.
        """
        found = self.step_executor.stats.read_outputs(TRACK_NORMS.outputs)
        return found and ParamNorms(found[0], *found[1])

    def skipped_params(self) -> list[Tensor]:
        """The parameters that `skip_nonfinite_tensors` kept out of the last step. The host waits for the device."""
        found = self.step_executor.stats.read_outputs(SKIP_NONFINITE_TENSORS.outputs)
        return list(compress(found[0], found[1][0].tolist())) if found else []

    # Checkpoints and copies

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in torch's layout, which shares the live tensors. docs/formats.md specifies it."""
        check_caller_is_patched()
        self.step_executor.check_weights_not_swapped("save a checkpoint")
        # Our hook runs first, so that the user's hooks see the saved form.
        handle = self.register_state_dict_post_hook(lambda _, packed: self.export_checkpoint(packed), prepend=True)
        try:
            return super().state_dict()
        finally:
            handle.remove()

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of ours, torch's, apex's or bitsandbytes'. If it raises, nothing has changed."""
        check_caller_is_patched()
        self._register_load_hook()
        super().load_state_dict(state_dict)
        self.state_store.wait_for_paged_state()  # This frees the pinned memory of the old state.

    def _register_load_hook(self) -> None:
        """Our hook comes after the user's. It also runs when code calls torch's own `load_state_dict` on us."""
        self._optimizer_load_state_dict_pre_hooks[_LOAD_KEY] = FusedOptimizer._load  # type: ignore[assignment]
        self._optimizer_load_state_dict_pre_hooks.move_to_end(_LOAD_KEY)

    def _load(self, saved: dict[str, Any]) -> dict[str, Any]:
        """torch would cast every state tensor to its parameter's dtype, but it leaves an unknown key alone."""
        self.step_executor.check_weights_not_swapped("load a checkpoint")
        has_import_hooks = self._overrides_method("complete_saved_state", "import_state")
        loaded = load_checkpoint(self.state_store, saved, self._rule, self, has_import_hooks)
        self.step_executor.has_stepped = False
        attributes = {"state": loaded.state, "param_overrides": loaded.overrides, "_counters": loaded.counters}
        return {"state": {_LOAD_KEY: attributes}, "param_groups": loaded.groups}

    def _overrides_method(self, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(FusedOptimizer, name) for name in names)

    def _parse_saved(self, saved: State, param: Tensor, label: str) -> ParsedState:
        schema = self._rule.state_schema
        imported = self.import_state(nesting.flatten_moments(saved, schema, label))
        return saved_state.parse_saved_state(imported, param, schema, label)

    def __getstate__(self) -> dict[str, Any]:
        self.step_executor.check_weights_not_swapped("copy or pickle the optimizer")
        attributes = {name: getattr(self, name) for name in (*_PICKLED, "_counters")}
        return super().__getstate__() | attributes | {"state": self.state_store.export_entries()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch's `load_state_dict` ends here too, with only the state and the groups.
        # torch sets all of these attributes in one call, so Ctrl-C leaves the old state or the new.
        super().__setstate__(state | state["state"].get(_LOAD_KEY, {}))
        self._register_load_hook()
        if "defaults" in state:
            self._init_transient_attributes(self.param_groups)
            self.state_store.restore_views(nesting.migrate_keys)
            return
        for group in self.param_groups if self.capturable else ():
            if group["lr"] is not None:
                group["lr"] = float(group["lr"])
                move_lr_to_device(group, self.lr_dtype)
        # The caller may now step, and write or free the checkpoint, on any stream.
        synchronize_current_streams(iter_params(self.param_groups))

    def __copy__(self) -> "FusedOptimizer":
        clone = object.__new__(type(self))
        clone.__setstate__(self.__getstate__())
        clone.state = self.state  # A pickle holds the stored form, but a shallow copy shares the dict, as torch's does.
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedOptimizer":
        memo[id(self.sharded_over)] = self.sharded_over  # A process group cannot be copied.
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    # Extension points that only subclasses need

    def check_settings(self, settings: Settings, overshoot: float) -> None:
        """Raises for invalid settings of the constructor or of a new group.

        A setting that schedulers change may be below 0 by less than `overshoot`.
        """
        self._rule.option_schema.check(settings, overshoot)
        self.step_executor.partitioner.get_layouts(self, settings)

    def rule_settings(self, settings: Settings) -> Settings:
        """Returns what the rule and the options read, given a group's normalized settings. It may raise."""
        return settings

    def local_pair(self, param: Any, grad: Any) -> tuple[Tensor, Tensor, torch.Size]:
        """For a tensor subclass: what the kernel gets in place of it and of its gradient, and its whole shape."""
        return sharding.get_local_param_and_grad(param, grad)

    def rests_at_zero_gradient(self, settings: Settings) -> bool:
        """Whether the rule is elementwise, and changes nothing where the gradient and any `sparse_moment` are zero.

        The step of a sparse gradient then visits only the other rows. `settings` are those of `rule_settings`.
        """
        return False

    @staticmethod
    def get_matrix_shape(shape: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
        """The shape in which matrix functions see a parameter. If that is smaller, it is a stack of such matrices."""
        if len(shape) < 2:
            raise ValueError(f"a matrix function needs two dimensions or more, not shape {shape}. Branch on grad.dim()")
        return shape[0], math.prod(shape[1:])

    def prepare_backward(self) -> None:
        """Runs before a backward changes its first weight. A class with its own `take_step` must define it too."""

    def prepare_state(self, members: list[ParamInfo]) -> None:
        """Runs before the state of these parameters is created or converted. Entries that it adds are kept."""

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        """The checkpoint for what torch's `state_dict` has packed. The user's hooks get the result."""
        schema, has_export_hook = self._rule.option_schema, self._overrides_method("export_state")
        return save_checkpoint(self.state_store, schema, packed, self.export_state, has_export_hook)

    def export_state(self, param: Tensor, state: State) -> State:
        """One parameter's entry in a checkpoint. `state` has codes and scales under dotted keys. Do not change it."""
        return saved_state.export_entries(state, param, self._rule.state_schema, self.reshardable_state_dict)

    def is_saved_form(self, state: State) -> bool:
        """Whether a dict in `state` came from a checkpoint. Some trainers put one there instead of loading it."""
        return saved_state.is_saved_form(state, self._rule.state_schema)

    def complete_saved_state(self, saved: State, group: Group, param: Tensor) -> State:
        """Runs before `import_state`, for an entry that needs its checkpoint's `group` or its parameter to be read."""
        return saved

    def import_state(self, saved: State) -> State:
        """Translates one parameter's entry of a checkpoint into a form that we read. It must not change `saved`."""
        return saved

    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
        """May change a loaded group, and the new state of its `params`, before either takes effect."""
        apex.drop_steps(group)
