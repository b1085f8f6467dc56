"""Passes buckets of parameters to the step executor during backward, and the remaining ones in `step()`."""

import math
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from fused_optim.groups import Settings
from fused_optim.step.backward import recomputation, validation, wrapper_detection
from fused_optim.step.backward.bucket_index import BucketIndex
from fused_optim.step.backward.buckets import Bucket, Buckets
from fused_optim.step.backward.grad_placeholder import SECOND_GRADIENT_ERROR, is_placeholder, make_placeholder
from fused_optim.step.backward.hooks import GradientHooks
from fused_optim.step.backward.saved_aliases import SavedAliases
from fused_optim.step.backward.swapping import swap_in_params
from fused_optim.step.executor import Step, StepExecutor
from fused_optim.step.partition import ParamPartition
from fused_optim.step.protocol import Optimizer
from fused_optim.streams import record_events, wait_for_events

_DEFAULT_BUCKET_COUNT, _MIN_DEFAULT_BUCKET_BYTES = 32, 2**20


class BucketScheduler:
    """The part of a FusedOptimizer that steps in backward. It changes nothing until `attach` is called."""

    def __init__(
        self, optimizer: Optimizer, executor: StepExecutor, bucket_bytes: int | None, defer: Tensor | Iterable[Tensor],
        previous: "BucketScheduler | None",
    ) -> None:  # fmt: skip
        if bucket_bytes is not None and (type(bucket_bytes) is not int or bucket_bytes < 0):
            raise ValueError(f"bucket_bytes must be an integer from 0, or None, not {bucket_bytes!r}")
        validation.check_class(type(optimizer))
        if not optimizer.set_grad_none:
            raise ValueError(validation.ZEROED_GRADIENT_ERROR)
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._executor, self._bucket_bytes = executor, bucket_bytes
        self._deferred = {id(info.param): info.param for info in optimizer.roster.find_params(defer)}
        self._hooks = GradientHooks(self._on_gradient)
        self._index_params(previous._hooks if previous else None)
        self._get_validated_partition()
        self._buckets = Buckets()
        self._step: Step | None = None
        self._is_paused = False
        self._backward_ids: set[int] = set()
        """Of the running backward passes, which will call `_on_backward_end`."""
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self.last_updated: dict[int, Tensor] = {}
        """The parameters that the last step updated, by id."""

    def attach(self) -> None:
        """Registers the hooks, or updates them after the parameters have changed."""
        wrapper_detection.install_patches()
        recomputation.install_patches()
        self._hooks.set_params(self.index.params)

    def detach(self) -> None:
        """Removes the hooks."""
        self._hooks.set_params(())

    def check_idle(self) -> None:
        """Raises in the middle of a step."""
        if self._is_paused or self._get_started_step():
            raise RuntimeError("call step_in_backward() after step(), and outside `with optimizer.accumulate()`")

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Inside it, gradients only accumulate."""
        was_paused, self._is_paused = self._is_paused, True
        self._buckets.pop_all()  # A backward that failed may have left some, whose gradients are no longer complete.
        try:
            yield
        finally:
            self._is_paused = was_paused

    def finish_step(self, gate: Settings) -> None:
        """Updates the parameters that still have a gradient, and ends the step, also if it raises."""
        try:
            gate = self._executor.loss_scaling.add_arguments(gate, self._optimizer, None)[0]
            if any(name != "grad_scale" or isinstance(value, Tensor) or value != 1 for name, value in gate.items()):
                raise RuntimeError(validation.LOSS_SCALING_ERROR)
            if step := self._get_started_step():
                validation.check_placeholders_kept(step.updated.values())
                settings = validation.snapshot_settings(self._optimizer.param_groups, self._get_validated_partition())
                validation.check_unchanged(self._settings, settings)
                self._update_index()
            else:
                step = self._begin_step()
            self._buckets.pop_all()
            for param in self.index.params:
                if id(param) not in step.updated and param.grad is not None:
                    self._buckets.add(param, math.inf)
            for bucket in self._buckets.pop_all():
                self._update_bucket(bucket, step)
            self._executor.end_step(step)
            self.last_updated = step.updated
        finally:
            recomputation.forget_readers(self.index.indices)
            self._reset_step()

    def discard_step(self, set_to_none: bool) -> None:
        """For `zero_grad`. It raises once if the weights have changed, and the next backward starts a new step."""
        if not set_to_none:
            raise ValueError(validation.ZEROED_GRADIENT_ERROR)
        if self._reset_step():
            for param in self.index.params:
                param.grad = None
            raise RuntimeError(validation.DISCARDED_STEP_ERROR)

    def _get_started_step(self) -> Step | None:
        """Returns the current step if it has changed a weight."""
        return self._step if self._step and self._step.updated else None

    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            if self._step and id(param) in self._step.updated:
                raise RuntimeError(SECOND_GRADIENT_ERROR)
            if self._is_paused or id(param) in self._deferred:
                return
            if (backward_id := torch._C._current_graph_task_id()) not in self._backward_ids:
                if wrapper_detection.is_backward_scaled():
                    raise RuntimeError(validation.LOSS_SCALING_ERROR)
                self._saved_aliases.release_graph()  # A reentrant backward has a graph of its own.
                if backward_id >= 0:
                    self._backward_ids.add(backward_id)
                    wrapper_detection.queue_backward_callback(partial(self._on_backward_end, backward_id))
            if recomputation.awaits_recomputation(param) or self._saved_aliases.is_still_saved(param):
                return  # Backward will read the old weight again, so `step()` updates it.
            if bucket := self._buckets.add(param, 0 if id(param) in self._swapped_ids else self._capacity):
                self._update_bucket(bucket, self._get_started_step() or self._begin_step())

    @torch._disable_dynamo
    def _on_backward_end(self, backward_id: int) -> None:
        with self._lock:
            self._backward_ids.discard(backward_id)
            self._saved_aliases.release_graph()
            for bucket in self._buckets.pop_all():
                self._update_bucket(bucket, self._get_started_step() or self._begin_step())

    def _index_params(self, previous_hooks: GradientHooks | None = None) -> None:
        index = BucketIndex(self._optimizer.param_groups)
        validation.check_params(index.params)
        if any(wrapper_detection.OWNERS.get(key) not in (None, self._hooks, previous_hooks) for key in index.indices):
            raise ValueError("another optimizer steps these parameters in backward; call its step_in_backward(False)")
        total_bytes = sum(param.numel() * param.itemsize for param in index.params if param.requires_grad)
        default = max(total_bytes // _DEFAULT_BUCKET_COUNT, _MIN_DEFAULT_BUCKET_BYTES)
        self.index, self._capacity = index, default if self._bucket_bytes is None else self._bucket_bytes
        self._placeholders: dict[int, Tensor] = {}
        self._saved_aliases = SavedAliases()
        self._swapped_ids: set[int] = set()
        """Of the parameters that have left their device while in a bucket. Each now closes its bucket at once."""

    def _update_index(self) -> None:
        if not (previous := self.index).is_valid(self._optimizer.param_groups):
            self._index_params()
            self.attach()
        del previous  # It has kept the ids of removed parameters from being reused until their hooks were gone.

    def _get_validated_partition(self) -> ParamPartition:
        validation.check_options(self._optimizer)
        partition = self._executor.partitioner.get_partition(self._optimizer, measures_norm=False)
        validation.check_rule(self._optimizer, partition.step_schedule, self.index.params)
        return partition

    @torch.no_grad()
    def _begin_step(self) -> Step:
        self._executor.check_weights_not_swapped("step in backward, except under optimizer.accumulate(),")
        self._optimizer.prepare_backward()
        self._update_index()
        self._get_validated_partition()
        step = self._executor.begin_step(self._optimizer, None)
        self._settings = validation.snapshot_settings(self._optimizer.param_groups, step.partition)
        self._begin_events = record_events(self.index.params)
        """Each bucket's stream waits for the work that began the step, such as writing lr."""
        self._step = step
        return step

    @torch.no_grad()
    def _update_bucket(self, bucket: Bucket, step: Step) -> None:
        ready = {
            key: param
            for key, param in bucket.params.items()
            if key in self.index.indices and key not in step.updated and param.grad is not None
        }
        if not ready:
            return
        swapped = [param for param in ready.values() if param.device != bucket.device]
        self._swapped_ids.update(map(id, swapped))
        with bucket.use_stream(), swap_in_params(swapped, bucket.device) if swapped else nullcontext():
            wait_for_events(self._begin_events, bucket.device)
            self._executor.update_params(step, self.index.get_subset(step.partition, ready))
            for key, param in ready.items():
                try:
                    param.grad = self._placeholders[key]
                except (KeyError, RuntimeError):  # torch rejects the cached one if the parameter was moved or cast.
                    param.grad = self._placeholders[key] = make_placeholder(param.grad)

    def _reset_step(self) -> bool:
        """Returns whether the step had changed any weight."""
        step, self._step = self._get_started_step(), None
        self._buckets.pop_all()
        self._backward_ids.clear()
        self._saved_aliases.release_graph()
        for param in step.updated.values() if step else ():
            if is_placeholder(param.grad):
                param.grad = None
        return step is not None
