"""Executes a step: `begin_step`, then `update_params` on all parameters or on subsets, then `end_step`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fused_optim.amp.loss_scaling import LossScaling
from fused_optim.cuda_graphs import is_capturing, move_lr_to_device
from fused_optim.distributed import sharding
from fused_optim.distributed.shard_reduction import ShardReduction
from fused_optim.groups import Group, Settings, iter_params
from fused_optim.options.registry import MAX_GRAD_NORM
from fused_optim.rule import get_rule
from fused_optim.state.conversion import mark_as_captured
from fused_optim.state.global_state import get_global_state
from fused_optim.state.masters import reset_weight_copies
from fused_optim.step.grad_scaling import GRAD_NORM, STEP_SKIPPED
from fused_optim.step.idle_averages import find_averaged_ranges, update_idle_averages
from fused_optim.step.inputs import STEP_INPUTS, bind_step_inputs
from fused_optim.step.matrix.plan import get_matrix_plan
from fused_optim.step.matrix.runner import prepare_matrix_step
from fused_optim.step.param_stats import ParamStats
from fused_optim.step.partition import ParamPartition, Partitioner
from fused_optim.step.protocol import Optimizer
from fused_optim.step.reduction_scope import ReductionScope, check_sharded_over
from fused_optim.step.sparse import build_sparse_batches
from fused_optim.step.step import ParamSubset, Step
from mta.runtime.copy_on_write import release_copied_memory
from mta.runtime.launch import AllReduceHook, LaunchCache, TensorBatch, launch_schedule
from mta.runtime.tensors import UnsupportedLayout
from mta.tracing import NEXT_VALUE_PREFIX

_NO_STATS = ParamStats({})


class StepExecutor:
    """Owns all that one step keeps for the next. It has no reference to its optimizer, and is not pickled."""

    def __init__(self, setting_keys: tuple[str, ...], groups: list[Group]) -> None:
        self.partitioner = Partitioner(setting_keys)
        self._captured_lrs: dict[int, Tensor] = {}
        self._averaged_ranges: tuple[ParamPartition | None, list[int]] = None, []
        self.launch_cache = LaunchCache()
        self._plan_cache: dict[str, Any] = {}
        self.loss_scaling = LossScaling()
        self.reduction_scope = ReductionScope(groups)
        self.stats = _NO_STATS
        self.has_stepped = False
        self.are_weights_swapped = False
        """True inside `use_ema()`."""

    def check_weights_not_swapped(self, action: str) -> None:
        """Raises inside `use_ema()`."""
        if self.are_weights_swapped:
            raise RuntimeError(
                f"cannot {action} inside `with optimizer.use_ema()`, where the weights are not the trained ones"
            )

    def begin_step(self, optimizer: Optimizer, gate: Settings | None) -> Step:
        """Does the work that reads every group. `gate` is as for `take_step`, or None for no scaling of any kind."""
        groups = optimizer.param_groups
        scaling = ({}, False, None) if gate is None else self._resolve_scaling(optimizer, gate)
        arguments, measures_norm, sharded_over = scaling
        partition = self.partitioner.get_partition(optimizer, measures_norm)
        is_captured = is_capturing() and any(param.is_cuda for param in iter_params(groups))
        for group in groups if optimizer.capturable else ():
            move_lr_to_device(group, optimizer.lr_dtype)
            if is_captured:  # The graph keeps reading this tensor, even after the group has got another lr.
                self._captured_lrs[id(group["lr"])] = group["lr"]
        if not self.has_stepped and not is_captured:
            reset_weight_copies(optimizer.state_store, optimizer.roster.iter_param_infos() if optimizer.state else ())
            self.has_stepped = True
        if partition.step_schedule.needs_whole_layers:
            self.reduction_scope.original_params.check_not_flattened(groups)
        outputs = partition.step_schedule.outputs
        return Step(
            optimizer, partition, arguments, sharded_over, is_captured, ParamStats(outputs) if outputs else _NO_STATS
        )

    def update_params(self, step: Step, subset: ParamSubset | None = None) -> None:
        """Updates those of `subset`, or of all parameters, that have a gradient. An error comes before any write."""
        optimizer, step_schedule, arguments = step.optimizer, step.partition.step_schedule, step.arguments
        batches, outputs = self._build_batches(step, subset), step.outputs
        can_skip = step.partition.measures_norm or "found_inf" in arguments
        has_collectives = step_schedule.has_global_sums or step_schedule.has_global_state
        if not batches and (can_skip or (has_collectives and sharding.is_distributed())):
            batches = [step.make_empty_batch()]  # This rank still reports its outputs, and joins the collectives.
        all_reduce = self._make_all_reduce(step, subset)
        if can_skip:
            outputs[STEP_SKIPPED] = torch.empty((), dtype=torch.bool, device=batches[0].device)
        if step.partition.measures_norm:
            outputs[GRAD_NORM] = torch.empty((), dtype=torch.float32, device=batches[0].device)
        if step_schedule.has_global_state and batches:
            global_state = get_global_state(
                get_rule(optimizer.__class__).global_state, optimizer.param_groups, batches[0].device
            )
            arguments = arguments | global_state
            outputs |= {NEXT_VALUE_PREFIX + name: tensor for name, tensor in global_state.items()}
        if step_schedule.schedule.has_extern_call:
            matrix_plan = get_matrix_plan(step, subset, subset.plan_cache if subset else self._plan_cache)
            launch = prepare_matrix_step(step, matrix_plan, batches, all_reduce, self._build_batches)
        else:
            batch_outputs = step.prepare_batches(batches)
            launch = partial(
                launch_schedule, batches, step_schedule.schedule, arguments, outputs, all_reduce, batch_outputs
            )
        if subset:  # Ctrl-C arrives as the launch returns, and must not let it run twice.
            step.updated |= subset.params
        try:
            launch()
        except Exception:
            for key in subset.params if subset else ():
                del step.updated[key]
            raise

    def end_step(self, step: Step) -> None:
        """Publishes the step's results, and updates the averages of the parameters without a gradient."""
        self.stats, optimizer = step.stats, step.optimizer
        optimizer.grad_norm, optimizer.step_skipped = step.outputs.get(GRAD_NORM), step.outputs.get(STEP_SKIPPED)
        if step.partition is not self._averaged_ranges[0]:
            self._averaged_ranges = step.partition, find_averaged_ranges(step.partition)
        for range_index in self._averaged_ranges[1]:
            is_skipped = step.outputs.get(STEP_SKIPPED, False)
            update_idle_averages(optimizer.state_store, step.partition, range_index, step.updated, is_skipped)

    def _resolve_scaling(self, optimizer: Optimizer, gate: Settings) -> tuple[Settings, bool, Any]:
        """Returns the launch arguments, whether the step computes the total norm, and over which ranks."""
        gate, measures_norm, sharded_over = self.loss_scaling.add_arguments(gate, optimizer, optimizer.sharded_over)
        if optimizer.max_grad_norm is not None or optimizer.skip_nonfinite:
            sharding.check_sharding_is_declared(iter_params(optimizer.param_groups), sharded_over)
            MAX_GRAD_NORM.check(limit := MAX_GRAD_NORM.normalize(optimizer.max_grad_norm))
            return gate | {"max_grad_norm": limit}, True, sharded_over
        if measures_norm:
            sharded_over = sharding.resolve_overflow_group(iter_params(optimizer.param_groups), sharded_over)
        return gate, measures_norm, sharded_over

    def _make_all_reduce(self, step: Step, subset: ParamSubset | None) -> AllReduceHook | None:
        plan, optimizer, sharded_over = step.partition.step_schedule, step.optimizer, step.sharded_over
        if not (plan.schedule.has_reductions or plan.needs_whole_layers or plan.has_global_state):
            return None
        if subset:  # Its sums belong to single tensors.
            return ShardReduction(list(subset.params.values()), None).get_hook() if sharding.is_distributed() else None
        if sharding.is_distributed():
            check_sharded_over(optimizer.sharded_over)  # It may have been assigned since the constructor checked it.
        if plan.has_global_sums:
            sharding.check_sharding_is_declared(
                iter_params(optimizer.param_groups), sharded_over := optimizer.sharded_over
            )
        clips, measures_norm = optimizer.max_grad_norm is not None, step.partition.measures_norm
        return self.reduction_scope.make_all_reduce(optimizer.param_groups, plan, measures_norm, clips, sharded_over)

    def _build_batches(self, step: Step, subset: ParamSubset | None) -> list[TensorBatch]:
        """Validates the parameters that have a gradient, and first builds any state that they lack."""
        optimizer, partition = step.optimizer, step.partition
        cache, slices = (subset.launch_cache, subset.slices) if subset else (self.launch_cache, None)
        groups, build, hit_count = optimizer.param_groups, cache.get_batches, cache.hit_count
        arguments = partition.native, groups, optimizer.state, optimizer.step_counters, optimizer.local_pair, slices
        try:
            try:
                batches, unready = build(*arguments)
            except UnsupportedLayout:  # Looking for sparse gradients first would slow every other step.
                if not optimizer.takes_sparse_gradients or step.is_captured:
                    raise
                build = partial(build_sparse_batches, optimizer, partition)
                batches, unready = build(*arguments)
            if step.is_captured:
                if unready or not optimizer.capturable:
                    raise RuntimeError(
                        "to capture a step in a CUDA graph, pass capturable=True and take one step before capturing"
                    )
                mark_as_captured(optimizer.state.values())
            if unready:
                optimizer.state_store.ensure_state([partition.get_param_info(groups, *each) for each in unready])
                batches, unready = build(*arguments)
                assert not unready, f"the extension rejects the new state at (range, offset) {unready[0]}"
        except (TypeError, ValueError) as error:
            optimizer.roster.add_param_names(error)
            raise
        if cache.hit_count == hit_count:  # Validating the state has copied whatever it shared with a checkpoint.
            release_copied_memory()
        if partition.step_schedule.has_step_inputs or STEP_INPUTS in step.arguments:
            bind_step_inputs(batches, get_rule(optimizer.__class__).step_inputs, step.arguments.get(STEP_INPUTS, {}))
        return batches
