"""Partitions an optimizer's groups into ranges of parameters with the same settings, and schedules their programs."""

import math
from functools import cache
from typing import NamedTuple

from fused_optim.groups import Group, Settings, attach_overrides, iter_params, split_by_overrides
from fused_optim.matrix.program import MatrixProgram
from fused_optim.rule import get_rule
from fused_optim.state.layout import StateLayout
from fused_optim.state.param_registry import ParamInfo, make_param_info
from fused_optim.step.group_config import GroupConfig, GroupConfigCache
from fused_optim.step.program import StepProgram, get_trace_cache
from fused_optim.step.protocol import Optimizer
from mta.runtime.launch import ParamRange, ParamRanges, ProgramVariant
from mta.runtime.tensors import unwrap_tensor
from mta.scheduling import Schedule, build_schedule
from mta.tracing import RuleError, TraceFailure


class StepSchedule(NamedTuple):
    """The schedule of the programs of all groups. Each flag holds if it does for any `StepProgram`."""

    schedule: Schedule
    needs_whole_layers: bool
    needs_shapes: bool
    has_global_sums: bool
    has_global_state: bool
    has_step_inputs: bool
    outputs: dict[str, set[int]]
    """The indices of the programs that report each per-parameter value."""
    matrix_programs: tuple[MatrixProgram | None, ...]
    """By the index of a program."""


class ParamPartition(NamedTuple):
    """It stays valid until a setting other than lr changes."""

    ranges: list[ParamRange]
    configs: list[GroupConfig]
    """By range."""
    native: ParamRanges
    step_schedule: StepSchedule
    measures_norm: bool

    def get_param_info(self, groups: list[Group], range_index: int, offset: int) -> ParamInfo:
        """Looks up a parameter by its range and its offset in it."""
        group_index, start = self.ranges[range_index][:2]
        param = groups[group_index]["params"][start + offset]
        return make_param_info(param, self.configs[range_index].layouts, group_index, start + offset)


class Partitioner:
    """Caches the config of each set of settings, and the partition of the last step."""

    def __init__(self, setting_keys: tuple[str, ...]) -> None:
        self._guarded_keys = frozenset(setting_keys) - {"lr"}
        # Any number can be assigned to a group, saved and loaded. Only a step rejects one that is out of range.
        self._step_configs = GroupConfigCache(setting_keys, math.inf)
        self._layout_configs = GroupConfigCache(setting_keys, None)
        self._partition: ParamPartition | None = None
        self._is_new = True

    def get_layouts(self, optimizer: Optimizer, settings: Settings) -> tuple[StateLayout, ...]:
        """Returns the layout of each variant of the rule."""
        if self._is_new:  # The constructor's validation is the first call.
            get_trace_cache(get_rule(optimizer.__class__)).reset()
            self._is_new = False
        self._layout_configs.discard_stale_configs(optimizer)
        return self._layout_configs.get_config(optimizer, settings).layouts

    def get_partition(self, optimizer: Optimizer, measures_norm: bool) -> ParamPartition:
        """Returns the partition of the last step, unless more than lr and the lists of parameters has changed."""
        groups, overrides, cached = optimizer.param_groups, optimizer.param_overrides, self._partition
        if self._step_configs.discard_stale_configs(optimizer):
            cached = None
        may_reuse = cached and optimizer.state and cached.measures_norm == measures_norm
        if cached and may_reuse and cached.native.check_guards(groups, overrides):
            return cached
        self._partition, self._step_configs.has_seen_mutable, is_cacheable = None, False, True
        translated_keys = {*optimizer.aliases, *optimizer.spanning_options}
        for group in groups:
            if not translated_keys.isdisjoint(group):
                optimizer.take_stray_options(group)
                # A key that remains repeats an attribute, which must be compared with it at every step.
                is_cacheable &= translated_keys.isdisjoint(group)
        if overrides:
            optimizer.roster.check_overridden_params(optimizer.state)
        force_zero_lr = bool(overrides) and not optimizer.state and _is_initialization_step(groups)
        partition = self._partition_params(optimizer, measures_norm, force_zero_lr)
        if is_cacheable and not force_zero_lr and not self._step_configs.has_seen_mutable:
            partition.native.install_guards(groups, overrides, self._guarded_keys)
            self._partition = partition
        return partition

    def _partition_params(self, optimizer: Optimizer, measures_norm: bool, force_zero_lr: bool) -> ParamPartition:
        selections = [
            (group_index, group, start, end, self._step_configs.get_config(optimizer, settings))
            for group_index, group in enumerate(attach_overrides(optimizer.param_groups, optimizer.param_overrides))
            for start, end, settings in split_by_overrides(group)
        ]
        ranges, configs, indices = [], [each[-1] for each in selections], dict[StepProgram, int]()
        is_norm_given = measures_norm and any(config.has_matrix_functions for config in configs)
        own_lrs = {
            (group_index, index): changes["lr"]
            for group_index, group in {each[0]: each[1] for each in selections}.items()
            for index, changes in group.get("overrides", ())
            if "lr" in changes
        }
        for group_index, group, start, end, config in selections:
            programs = (
                config.programs_with_given_norm
                if is_norm_given
                else config.programs_with_norm
                if measures_norm
                else config.programs
            )
            variants = [_make_program_variant(program, indices) for program in programs]
            numbers, layouts = config.numbers, [layout.native for layout in config.layouts]
            if force_zero_lr or (group_index, start) in own_lrs:
                numbers = numbers | {"lr": 0.0 if force_zero_lr else own_lrs[group_index, start]}
            ranges.append(
                ParamRange(group_index, start, end if group.get("overrides") else -1, numbers, variants, layouts)
            )
        return ParamPartition(ranges, configs, ParamRanges(ranges), _build_step_schedule(tuple(indices)), measures_norm)


def _make_program_variant(step: StepProgram | TraceFailure, indices: dict[StepProgram, int]) -> ProgramVariant:
    """Adds `step` to `indices`, which has the index of each program in the schedule."""
    if isinstance(step, TraceFailure):
        return ProgramVariant.from_failure(step)
    return ProgramVariant.from_program(step.program, indices.setdefault(step, len(indices)), step.input_count)


def _is_initialization_step(groups: list[Group]) -> bool:
    """torch creates state by a step with zero gradients and `lr=0`. An override's lr must not move a weight then."""
    grads = (param.grad for param in iter_params(groups) if param.grad is not None)
    return not any(group["lr"] for group in groups) and not any(unwrap_tensor(x, "a gradient").any() for x in grads)


@cache
def _build_step_schedule(programs: tuple[StepProgram, ...]) -> StepSchedule:
    couples_tensors = any(each.has_global_sums or each.has_global_state for each in programs)
    if couples_tensors and any(each.matrix_program for each in programs):
        raise RuleError('a rule that calls a matrix function cannot use sum_over_all or state of the kind "optimizer"')
    outputs: dict[str, set[int]] = {}
    for index, program in enumerate(programs):
        for name in program.outputs:
            outputs.setdefault(name, set()).add(index)
    return StepSchedule(
        build_schedule(tuple(each.program for each in programs)),
        any(each.needs_whole_layers for each in programs),
        any(each.needs_shapes for each in programs),
        any(each.has_global_sums for each in programs),
        any(each.has_global_state for each in programs),
        any(each.input_count for each in programs),
        outputs,
        tuple(each.matrix_program for each in programs),
    )
