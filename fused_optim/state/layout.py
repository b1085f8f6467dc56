"""The state specs of all parameters that run one program, for each dtype and size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fused_optim.state.schema import STATE_FORMATS, StateNaming, StateSchema
from fused_optim.state.spec import MASTER_FORMATS, MASTERS, StateSpec
from mta.caching import cached_property
from mta.formats.registry import FORMATS, PLAIN_FORMATS, Format
from mta.runtime import launch

Specs = tuple[StateSpec, ...]
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


@dataclass(frozen=True, eq=False)
class MatrixLayout:
    """How parameters divide into matrices, and the state that has a shape of its own for each."""

    specs: Specs
    """In fp32."""
    formats: dict[torch.dtype, dict[str, str]]
    """By the parameter's dtype, and then by the name of a moment."""
    settings: dict[str, Any]
    matrix_shape_hook: Callable[[tuple[int, ...], dict[str, Any]], tuple[int, ...]]

    def get_matrix_shape(self, param: Tensor) -> tuple[int, ...]:
        """Raises if `param` is not a whole number of real matrices."""
        if param.is_complex():
            raise ValueError(f"a matrix function takes real matrices, not {param.dtype}")
        shape = tuple(self.matrix_shape_hook(tuple(param.shape), self.settings))
        if param.numel() and (not math.prod(shape) or param.numel() % math.prod(shape)):
            raise ValueError(f"get_matrix_shape returned {shape}, which does not divide shape {tuple(param.shape)}")
        return shape

    def get_shaped_specs(self, param: Tensor) -> list[tuple[StateSpec, tuple[int, ...], tuple[int, ...]]]:
        """Returns each spec in its format, its shape for one matrix, and its shape for the whole parameter."""
        matrix_shape, found = self.get_matrix_shape(param), []
        count = param.numel() // max(math.prod(matrix_shape), 1)
        for spec in self.specs:
            shape = self._resolve_shape(spec, matrix_shape)
            if spec.kind.sign and count * math.prod(shape) >= max(self.settings["min_quantized_size"], 1):
                spec = StateNaming().encode(spec, self.formats[param.dtype][spec.name], block_wise=True)
            found.append((spec, shape, shape if count == 1 else (count, *shape)))
        return found

    def _resolve_shape(self, spec: StateSpec, matrix_shape: tuple[int, ...]) -> tuple[int, ...]:
        assert spec.shape is not None
        if callable(spec.shape):
            shape = tuple(spec.shape(matrix_shape, self.settings))
        else:
            sizes = self.settings | {"rows": matrix_shape[0], "columns": math.prod(matrix_shape[1:])}
            shape = tuple(sizes[size] if isinstance(size, str) else size for size in spec.shape)
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"the state {spec.name!r} would have shape {shape}; expected non-negative integers")
        return shape


@dataclass(frozen=True, eq=False)
class StateLayout:
    """Allocation, validation, saving, loading and the extension each loop over one of its lists of specs."""

    specs: Specs
    """All but the master, in fp32 and on the parameter's device."""
    by_class: dict[tuple[torch.dtype, bool], Specs]
    """By the parameter's dtype, and by whether it has at least `min_large_size` elements."""
    min_large_size: int
    is_paged: bool
    is_row_major: bool
    """Whether the moments are row-major, whatever the parameter's strides."""
    reads_step: bool
    """Whether the rule's result depends on the step count."""
    is_plain: tuple[bool, ...]
    """For small and for large fp32 parameters: whether their state is `specs`, and is shown and saved as it is."""
    native: launch.Layout
    matrices: "MatrixLayout | None" = None
    """Set if the rule calls a matrix function."""

    @cached_property
    def keys(self) -> frozenset[str]:
        """The keys of all `specs`."""
        return frozenset(spec.key for spec in self.specs)

    @cached_property
    def shaped_names(self) -> frozenset[str]:
        """The names of the state with its own shape."""
        return frozenset(spec.name for spec in self.matrices.specs) if self.matrices else frozenset()

    @cached_property
    def starts_at_zero(self) -> bool:
        """Whether the initial value of all `specs` is zero."""
        return not any(spec.initial or spec.kind.starts_from_weight for spec in self.specs)

    @cached_property
    def moments(self) -> list[StateSpec]:
        """Those of `specs` that have a value per element."""
        return [spec for spec in self.specs if spec.is_moment]

    def get_plain_specs(self, param: Tensor) -> Specs | None:
        """Returns `specs` if `param` can skip the general conversions, which cost several times what torch's do."""
        is_plain = type(param) in PLAIN_TYPES and param.dtype is torch.float32 and param.is_contiguous()
        return self.specs if is_plain and self.is_plain[param.numel() >= self.min_large_size] else None

    def get_specs(self, param: Tensor) -> Specs:
        """Returns the specs for the dtype and size of `param`."""
        if specs := self.by_class.get((param.dtype, param.numel() >= self.min_large_size)):
            return specs
        if param.dtype != torch.complex64:
            raise TypeError(f"a parameter has dtype {param.dtype}; expected float32, float16, bfloat16 or complex64")
        return self.by_class[torch.float32, False]


def _select_weight_format(dtype: torch.dtype, master_weights: bool | None, stochastic_rounding: bool) -> Format:
    if master_weights and stochastic_rounding:
        raise ValueError("master_weights=True and stochastic_rounding=True exclude each other: a master is not rounded")
    if dtype != torch.float32 and stochastic_rounding:
        return FORMATS[f"{PLAIN_FORMATS[dtype].name}_stochastic"]
    return MASTER_FORMATS[dtype] if dtype in MASTERS and master_weights is not False else PLAIN_FORMATS[dtype]


def _assign_formats(state_format: Any, specs: Specs, dtype: torch.dtype) -> dict[str, str]:
    """Returns the name of a format for each spec that `state_format` applies to."""
    names = [spec.name for spec in specs if spec.kind.sign]
    if state_format == "param":
        state_format = PLAIN_FORMATS[dtype].name
    if not all(each in STATE_FORMATS for each in (state_format if isinstance(state_format, tuple) else [state_format])):
        known = ", ".join(map(repr, (*STATE_FORMATS, "param")))
        raise ValueError(f"state_format must be one of {known}, or a tuple with one per moment, not {state_format!r}")
    if not isinstance(state_format, tuple):
        return dict.fromkeys(names, state_format)
    if len(state_format) != len(names):
        raise ValueError(f"state_format {state_format} must have one entry for each moment: ({', '.join(names)})")
    return dict(zip(names, state_format, strict=True))


def _make_native_storage(schema: StateSchema, weight_format: Format, specs: Specs) -> launch.Storage:
    master_key = next((schema.get_view_key(spec) for spec in specs if spec.kind.is_master), None)
    fields = [launch.Field(weight_format.name, None, master_key, None, False)]
    for spec in (spec for spec in specs if spec.is_moment):
        aux_key, tag = (None, spec.tag) if schema.wraps_moments else (spec.aux_key, None)
        aux_key = aux_key and schema.slice_keys.get(aux_key, aux_key)
        fields.append(
            launch.Field(spec.format.name, schema.get_view_key(spec), aux_key, tag, schema.needs_wrapper(spec, specs))
        )
    return launch.Storage(fields, any(spec.is_paged for spec in specs), list(schema.master_view_keys - {master_key}))


def add_matrix_layout(layout: StateLayout, specs: Specs, settings: dict[str, Any], hook: Any) -> StateLayout:
    """`specs` are those that `layout` was built from, and `hook` is `FusedOptimizer.get_matrix_shape`."""
    state_format = tuple(x) if isinstance(x := settings["state_format"], list) else x
    formats = {dtype: _assign_formats(state_format, specs, dtype) for dtype in PLAIN_FORMATS}
    shaped = tuple(spec for spec in specs if spec.shape is not None)
    return replace(layout, matrices=MatrixLayout(shaped, formats, settings, hook))


@lru_cache(maxsize=1024)
def build_layout(
    schema: StateSchema, specs: Specs, is_row_major: bool, reads_step: bool, *, state_format: Any,
    min_quantized_size: int, block_wise: bool, master_weights: bool | None, stochastic_rounding: bool, paged: bool,
) -> StateLayout:  # fmt: skip
    """The keywords are the options of scope "layout". Raises if they contradict each other."""
    all_specs, specs = specs, tuple(spec for spec in specs if spec.shape is None)
    by_class, native = dict[tuple[torch.dtype, bool], Specs](), []
    for dtype in PLAIN_FORMATS:
        weight_format = _select_weight_format(dtype, master_weights, stochastic_rounding)
        formats = _assign_formats(state_format, all_specs, dtype)
        small = specs + ((MASTERS[dtype],) if weight_format.auxiliary_dtype else ())
        encoded = (schema.encode(spec, formats[spec.name], block_wise) if spec.kind.sign else spec for spec in small)
        large = tuple(replace(spec, is_paged=paged and (spec.is_moment or spec.kind.is_master)) for spec in encoded)
        by_class |= {(dtype, False): small, (dtype, True): large}
        native.append([_make_native_storage(schema, weight_format, each) for each in (small, large)])
    factored = {spec.key: spec.granularity for spec in specs if spec.granularity.is_factored}
    scalars = {spec.key: math.prod(spec.fixed_shape) for spec in specs if spec.granularity.is_scalar}
    layout = launch.Layout(native, min_quantized_size, factored, scalars, is_row_major)
    is_unconverted = (
        schema.has_default_naming and not factored and not any(x.variance_of or x.shape is not None for x in all_specs)
    )
    is_plain = tuple(is_unconverted and by_class[torch.float32, is_large] == specs for is_large in (False, True))
    return StateLayout(specs, by_class, min_quantized_size, paged, is_row_major, reads_step, is_plain, layout)
