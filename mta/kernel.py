"""`@mta.kernel`: compiles a Python function on tensors into an op for the applier."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial, reduce, update_wrapper
from operator import or_
from types import FunctionType
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from mta import _C, tracing
from mta.runtime.launch import BACKENDS, Arguments, ProgramVariant, Signature, TensorBatch
from mta.runtime.operands import Flag, ListSpec, get_overflow_flag, make_source
from mta.scheduling import build_schedule
from mta.tracing import (
    Granularity,
    Program,
    Proxy,
    RuleError,
    TraceCache,
    TraceFailure,
    Tracer,
    flatten_settings,
    make_rule_error,
)
from mta.tracing.guards import UnboundInput, UnboundInputError
from mta.tracing.settings import COUNT

RESULT_NAMES = [f"result {index}" for index in range(32)]
"""The names of the launch arguments that receive a kernel's return values."""


class KernelTrace(NamedTuple):
    """One variant of a traced kernel."""

    program: Program
    granularities: tuple[Granularity | None, ...]
    """Those of the return values."""
    returns_tuple: bool
    written_list_mask: int


class Specialization:
    """A kernel with every branch resolved, for one ListSpec."""

    def __init__(self, variants: tuple[KernelTrace | TraceFailure, ...], spec: ListSpec) -> None:
        traces = [trace for trace in variants if isinstance(trace, KernelTrace)]
        self._granularities, self._returns_tuple = traces[0].granularities, traces[0].returns_tuple
        if len({(trace.granularities, trace.returns_tuple) for trace in traces}) > 1:
            raise RuleError("a kernel must return the same kinds of results for every ndim")
        programs = tuple(dict.fromkeys(trace.program for trace in traces))
        self.schedule = build_schedule(programs)
        program_variants = [
            ProgramVariant.from_program(each.program, programs.index(each.program))
            if isinstance(each, KernelTrace)
            else ProgramVariant.from_failure(each)
            for each in variants
        ]
        written_list_mask = reduce(or_, (trace.written_list_mask for trace in traces))
        self.signature = Signature(spec.operands, spec.list_count, written_list_mask, program_variants)

    def launch(self, overflow_buf: Flag, tensor_lists: Any, arguments: Arguments) -> Any:
        """Returns the kernel's results. `arguments` has its scalar arguments by name, and this call adds entries."""
        flag = arguments[tracing.OVERFLOW] = get_overflow_flag(overflow_buf)
        batches = self.signature.get_batches(tensor_lists, False)
        if not self._granularities:
            for batch in batches:
                _C.run_schedule(batch, self.schedule.native, arguments, BACKENDS[batch.device])
            return None
        batch = batches[0] if batches else TensorBatch(torch.empty(0) if flag is None else flag, {}, {})
        results = [_allocate_result(granularity, batch) for granularity in self._granularities]
        arguments.update(zip(RESULT_NAMES, results, strict=False))
        _C.run_schedule(batch, self.schedule.native, arguments, BACKENDS[batch.device])
        return tuple(results) if self._returns_tuple else results[0]


class Kernel:
    """A function that runs over whole lists of tensors as one fused kernel. `kernel` creates one.

    `function` is the original, which still runs on real tensors.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        quantized: Mapping[str, str] | None = None,
        skip_on_overflow: bool = False,
    ) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a kernel must be a Python function, not {function!r}")
        update_wrapper(self, function)
        self.function, self._skips_on_overflow, self._quantized = function, skip_on_overflow, dict(quantized or {})
        parameters = inspect.signature(function).parameters.values()
        self._list_names = [param.name for param in parameters if param.kind <= param.POSITIONAL_OR_KEYWORD]
        self._scalar_names = [param.name for param in parameters if param.kind is param.KEYWORD_ONLY]
        self._defaults = {param.name: param.default for param in parameters if param.default is not param.empty}
        list_count = len(self._list_names)
        if list_count + len(self._scalar_names) < len(parameters) or self._defaults.keys() & self._list_names:
            raise make_rule_error("a kernel takes a required parameter per list, then scalars after a *", function)
        if not 0 < list_count <= _C.MAX_OPERANDS:
            raise make_rule_error(f"a kernel takes 1 to {_C.MAX_OPERANDS} lists, not {list_count}", function)
        for name, sign in self._quantized.items():
            if name not in self._list_names or sign not in ("signed", "positive"):
                message = f'quantized must map list names to "signed" or "positive", but has {name!r}: {sign!r}'
                raise make_rule_error(message, function)
        sources = [make_source(index, self._quantized.get(name)) for index, name in enumerate(self._list_names)]
        self._default_spec = ListSpec(list_count, tuple(sources))
        self._traces: TraceCache[KernelTrace] = TraceCache(function)
        self._specializations: dict[tuple[Hashable, ListSpec], Specialization] = {}
        self.specialize = cache(self._specialize_on_constants)

    def __reduce__(self) -> str:
        """Like a function, it is pickled by name."""
        return self.function.__qualname__

    def check_function(self) -> None:
        """Raises if the function is invalid. Code under an `if` on a scalar without a default is checked at a call."""
        try:
            self._specialize_on_values(dict.fromkeys(self._scalar_names, UnboundInput()) | self._defaults)
        except RuleError as error:
            if not isinstance(error.__cause__, UnboundInputError):
                raise

    def __call__(
        self, chunk_size: int, overflow_buf: Tensor | None, tensor_lists: Any, *args: Any, **kwargs: Any
    ) -> Any:
        scalars = self._defaults | dict(zip(self._scalar_names, args, strict=False)) | kwargs
        has_duplicate = kwargs and not kwargs.keys().isdisjoint(self._scalar_names[: len(args)])
        if len(args) > len(self._scalar_names) or scalars.keys() != set(self._scalar_names) or has_duplicate:
            raise TypeError(
                f"{self.function.__name__} takes the arguments ({', '.join(self._scalar_names)}) after its lists, "
                f"but got {len(args)} by position and ({', '.join(kwargs)}) by name"
            )
        return self._specialize_on_values(scalars).launch(overflow_buf, tensor_lists, flatten_settings(scalars))

    def _specialize_on_values(self, scalars: Arguments) -> Specialization:
        kinds = tuple([tracing.get_value_kind(scalars[name]) for name in self._scalar_names])
        try:
            return self._get_specialization(kinds, flatten_settings(scalars), self._default_spec)
        except TypeError:  # Checking only after the cache lookup has failed costs a valid call nothing.
            for name, kind in zip(self._scalar_names, kinds, strict=True):
                if not isinstance(kind, Hashable):
                    raise TypeError(f"{name} must be a number, a tensor or a hashable constant, not {kind!r}") from None
            raise

    def _specialize_on_constants(self, spec: ListSpec | None = None, **constants: Any) -> Specialization:
        """For an op that knows its flags, and so needs no guards. Scalars not in `constants` stay variables."""
        kinds = tuple(constants.get(name, COUNT if name == "step" else float) for name in self._scalar_names)
        return self._get_specialization(kinds, {}, spec or self._default_spec)

    def _get_specialization(self, kinds: tuple[Any, ...], scalars: Arguments, spec: ListSpec) -> Specialization:
        key = (self._traces.get(kinds, scalars, self._trace_kernel), spec)
        if key not in self._specializations:
            try:
                self._specializations.setdefault(key, Specialization(*key))
            except RuleError as error:
                raise make_rule_error(str(error), self.function) from None
        return self._specializations[key]

    def _trace_kernel(self, tracer: Tracer, kinds: tuple[Any, ...]) -> KernelTrace:
        named_kinds = zip(self._scalar_names, kinds, strict=True)
        scalars = {name: tracer.wrap_input(name, kind, is_argument=True) for name, kind in named_kinds}
        operands = [tracer.get_operand(index) for index in range(len(self._list_names))]
        targets = [proxy.node for proxy in operands]
        output = tracer.trace_function(self.function, *operands, **scalars)

        written_indices = [index for index, proxy in enumerate(operands) if proxy.node is not targets[index]]
        for index in written_indices:
            tracer.store(targets[index], operands[index])
        if not self._quantized.keys().isdisjoint(self._list_names[index] for index in written_indices):
            if not isinstance(scalars.get("step"), Proxy):
                raise make_rule_error(
                    "a kernel that writes a quantized list needs a scalar parameter named `step`. It must increase "
                    "with each call, because it seeds the noise of stochastic rounding",
                    self.function,
                )
            tracer.round_stochastically(scalars["step"])
        results = output if isinstance(output, tuple) else () if output is None else (output,)
        if len(results) > len(RESULT_NAMES):
            raise make_rule_error(f"the kernel has {len(results)} results (limit {len(RESULT_NAMES)})", self.function)
        for name, result in zip(RESULT_NAMES, results, strict=False):
            if result is None:
                continue
            if not (isinstance(result, Proxy) and result.node.is_scalar):
                message = f"a kernel can return only scalars, not {result!r}. Write arrays in place, with copy_"
                raise make_rule_error(message, self.function, tracer.return_line)
            tracer.store_argument(name, result, per_tensor=result.node.granularity is Granularity.TENSOR, always=True)
        if self._skips_on_overflow:
            tracer.skip_on_overflow()
        program = tracer.build_program()
        if not (program.stores or program.finite_checks):
            raise make_rule_error("the kernel has no effect: it writes no list, and returns nothing", self.function)
        granularities = tuple(result if result is None else result.node.granularity for result in results)
        return KernelTrace(
            program, granularities, isinstance(output, tuple), sum(1 << index for index in written_indices)
        )


def _allocate_result(granularity: Granularity | None, batch: TensorBatch) -> Tensor | None:
    size = len(batch) if granularity is Granularity.TENSOR else ()
    return None if granularity is None else torch.empty(size, dtype=torch.float32, device=batch.device)


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(
    *, quantized: Mapping[str, str] | None = None, skip_on_overflow: bool = False
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles a function on tensors into an op for `multi_tensor_applier`, on the CPU and on CUDA.

    The function takes one tensor of each list, and then its scalars as keyword-only parameters. It modifies tensors in
    place, and may return sums and other scalars. docs/custom-rules.md lists the supported operations.

    Args:
        quantized: Maps the names of lists that may hold the pairs of `quantized_zeros` to "signed" or "positive". If
            the function writes such a list, it needs a scalar parameter named `step`.
        skip_on_overflow: Whether to write nothing if the overflow buffer is set, or if `report_nonfinite` sets it.

    Example:
        >>> @mta.kernel
        ... def blend(average, weight, *, decay):
        ...     average.lerp_(weight, 1 - decay)
        >>> averages, weights = [torch.zeros(3)], [torch.ones(3)]
        >>> mta.multi_tensor_applier(blend, None, [averages, weights], 0.75)
        >>> averages
        [tensor([0.2500, 0.2500, 0.2500])]
    """
    return partial(_create_kernel, options) if function is None else _create_kernel(options, function)


def _create_kernel(options: dict[str, Any], function: Callable[..., Any]) -> Kernel:
    result = Kernel(function, **options)
    result.check_function()
    return result
