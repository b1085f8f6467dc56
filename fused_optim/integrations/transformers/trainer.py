"""Makes a Hugging Face Trainer use one of our optimizers, configured from its TrainingArguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import Parameter
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fused_optim.groups import REPLICATED, Group, Settings
from fused_optim.integrations.transformers.clipping import ClippingInStep
from fused_optim.optimizer import FusedOptimizer
from fused_optim.optimizers.muon import FusedMuon
from fused_optim.optimizers.muon_groups import muon_groups

GroupFactory = Callable[[nn.Module], Iterable[Group]]

_TRAINER_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}
# Trainer sets these for its own Adafactor too. Otherwise that rule would ignore the learning rate.
_EXTERNAL_LR_SETTINGS = {"relative_step": False, "scale_parameter": False}


def use_in_trainer(
    trainer: Any, optimizer_class: type[FusedOptimizer], *, groups: GroupFactory | None = None, **options: Any
) -> None:
    """Makes a Hugging Face Trainer, or a subclass such as TRL's, train with this class. Call it before `train()`.

    The learning rate, the betas, eps, the weight decay and the clipping come from the trainer's arguments, as they are
    when training starts. docs/trainers.md has the details.

    Args:
        trainer: A Trainer that has no optimizer yet.
        optimizer_class: Any subclass of FusedOptimizer.
        groups: A function from the model to its parameter groups. For FusedMuon the default is `muon_groups`.
        **options: Further keywords for the constructor, such as `state_format`.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, FusedOptimizer)):
        raise TypeError(f"optimizer_class must be a subclass of FusedOptimizer, not {optimizer_class!r}")
    if groups is not None and not callable(groups):
        raise TypeError(
            f"groups must be a function of the model, whose parameters Trainer may replace, not {type(groups)}"
        )
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError("trainer has an optimizer already: omit `optimizers` and `optimizer_cls_and_kwargs`")
    if conflicts := options.keys() & _TRAINER_ARGUMENTS:
        name = min(conflicts)
        raise TypeError(f"{name} comes from the trainer: set TrainingArguments.{_TRAINER_ARGUMENTS[name]} instead")
    if trainer.is_deepspeed_enabled and hasattr(optimizer_class, "eval"):
        raise ValueError(
            f"{optimizer_class.__name__}.eval() cannot update the weights that DeepSpeed evaluates and saves. Use "
            "FSDP2 or DDP"
        )
    if groups is None and issubclass(optimizer_class, FusedMuon):
        groups = muon_groups
    trainer.optimizer_cls_and_kwargs = optimizer_class, _build_kwargs(optimizer_class, trainer.args, options)

    # An instance attribute wraps the method of any subclass.
    hooks = _TrainerHooks(trainer, optimizer_class, groups, options)
    trainer.create_optimizer = partial(hooks.create_optimizer, trainer.create_optimizer)
    trainer.save_model = partial(hooks.save_model, trainer.save_model)
    trainer.add_callback(hooks)


def _get_constructor_parameters(optimizer_class: type) -> Mapping[str, Parameter]:
    """A constructor that only forwards its keywords has the parameters of its base class."""
    classes = (base for base in optimizer_class.__mro__ if issubclass(base, FusedOptimizer))
    return next((parameters for base in classes if "lr" in (parameters := inspect.signature(base).parameters)), {})


def _build_kwargs(optimizer_class: type, args: Any, options: Settings) -> Settings:
    """Returns `options`, plus the values in `args` for the hyperparameters that the constructor accepts."""
    parameters = _get_constructor_parameters(optimizer_class)

    def resolve_value(argument: str, keyword: str, option_value: Any, default: Any) -> Any:
        """An argument at Trainer's default is AdamW's value, which need not suit this optimizer."""
        value = getattr(args, argument)
        if value == getattr(type(args), argument):
            return next(each for each in (option_value, default, value) if each not in (None, Parameter.empty))
        if option_value is not None and value != option_value:
            raise ValueError(f"{keyword}={options[keyword]!r} contradicts TrainingArguments.{argument}={value!r}")
        return value

    def resolve_keyword(argument: str, keyword: str) -> Any:
        return resolve_value(argument, keyword, options.get(keyword), parameters[keyword].default)

    adam_settings: Settings = {}
    if "betas" in parameters:
        defaults = default if isinstance(default := parameters["betas"].default, tuple | list) else (None, None)
        betas = options.get("betas", (None, None, *defaults[2:]))
        pairs = enumerate(zip(betas[:2], defaults, strict=False), 1)
        adam_settings["betas"] = (
            *(resolve_value(f"adam_beta{index}", "betas", *pair) for index, pair in pairs),
            *betas[2:],
        )
    elif parameters.keys() >= {"beta1", "beta2"}:
        adam_settings = {name: resolve_keyword(f"adam_{name}", name) for name in ("beta1", "beta2")}
    if adam_settings and "eps" in parameters and not isinstance(parameters["eps"].default, tuple):
        adam_settings["eps"] = resolve_keyword("adam_epsilon", "eps")
    fixed = _EXTERNAL_LR_SETTINGS if "relative_step" in parameters else {}
    fixed = {name: fixed[name] for name in fixed.keys() & parameters}
    return fixed | options | adam_settings | {"lr": args.learning_rate}


def _split_by_weight_decay(groups: Iterable[Group], trainer: Any, model: nn.Module) -> list[Group]:
    """Splits each group without a `weight_decay` as Trainer splits the model: biases and norms get no decay."""
    names = set(trainer.get_decay_parameter_names(model))
    decay_ids = {id(param) for name, param in model.named_parameters() if name in names}
    split_groups = []
    for group in groups:
        if not isinstance(group, dict):
            raise TypeError(f'groups must return dicts with "params", but one is a {type(group).__name__}')
        if "weight_decay" in group:
            split_groups.append(group)
            continue
        params = list(group["params"])
        for decays, weight_decay in ((True, trainer.args.weight_decay), (False, 0.0)):
            if subset := [param for param in params if (id(param) in decay_ids) == decays]:
                split_groups.append(group | {"params": subset, "weight_decay": weight_decay})
    return split_groups


def _is_replicated_on_all_ranks(model: nn.Module) -> bool:
    for ddp in model.modules():
        if isinstance(ddp, DistributedDataParallel):
            trainable_names = {name for name, param in ddp.module.named_parameters() if param.requires_grad}
            spans_world = dist.get_world_size(ddp.process_group) == dist.get_world_size()
            return spans_world and trainable_names.isdisjoint(ddp.parameters_to_ignore)
    return False


class _TrainerHooks:
    """The trainer's callback, and the wrappers of its methods."""

    def __init__(self, trainer: Any, cls: type[FusedOptimizer], groups: GroupFactory | None, options: Settings) -> None:
        self._trainer, self._optimizer_class, self._groups, self._options = trainer, cls, groups, options
        self._clipping = ClippingInStep(trainer)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Other events are no-ops. Inheriting them from TrainerCallback would require importing transformers."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None

    def _find_optimizer(self) -> Any:
        """Returns our optimizer from inside the wrappers of Accelerate and DeepSpeed, or None."""
        optimizer = self._trainer.optimizer
        while optimizer is not None and not isinstance(optimizer, self._optimizer_class):
            optimizer = getattr(optimizer, "optimizer", None)
        return optimizer

    def _set_mode(self, mode: str) -> None:
        """A schedule-free optimizer exposes its average only in eval mode, and that is what Trainer must save."""
        if set_mode := getattr(self._find_optimizer(), mode, None):
            set_mode()

    def create_optimizer(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Reads the arguments only now, because a hyperparameter search changes them for each trial."""
        trainer = self._trainer
        if trainer.optimizer is None:
            keywords = _build_kwargs(self._optimizer_class, trainer.args, self._options)
            if self._groups:
                model = args[0] if args else kwargs.get("model")
                model = trainer.model if model is None else model
                groups = self._groups
                has_eps = "eps" in self._options or trainer.args.adam_epsilon != type(trainer.args).adam_epsilon
                if getattr(groups, "func", groups) is muon_groups and has_eps:  # Its AdamW group inherits none.
                    groups = partial(muon_groups, **{"eps": keywords["eps"]} | getattr(groups, "keywords", {}))
                keywords["params"] = _split_by_weight_decay(groups(model), trainer, model)
            trainer.optimizer_cls_and_kwargs = self._optimizer_class, keywords
        # Another callback may save the model just before a step, so ours must run last to restore train mode.
        trainer.remove_callback(self)
        trainer.add_callback(self)
        return original(*args, **kwargs)

    def save_model(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._set_mode("eval")
        return original(*args, **kwargs)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if (optimizer := self._find_optimizer()) is None:
            raise RuntimeError(
                f"the trainer created another optimizer than {self._optimizer_class.__name__}. Its create_optimizer "
                'must use optimizer_cls_and_kwargs, and a DeepSpeed configuration must have no "optimizer"'
            )
        if optimizer.sharded_over is None and _is_replicated_on_all_ranks(self._trainer.model_wrapped):
            optimizer.sharded_over = REPLICATED
        self._clipping.finish_step()  # An error may have ended an earlier run in the middle of a step.

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._set_mode("train")

    on_pre_optimizer_step = on_step_begin

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._clipping.finish_step()

    def on_epoch_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.load_best_model_at_end:  # That loads an average, which a later mode switch would corrupt.
            self._set_mode("eval")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._set_mode("eval")
