"""The definition of one tensor of a parameter's state: its key, shape, format, initial value and placement."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mta.caching import cached_property
from mta.formats.encoded import Encoded
from mta.formats.registry import FORMATS, Format
from mta.tracing import Granularity

State = dict[str, Any]
"""One parameter's state by key: an item of `optimizer.state` or of a checkpoint."""
OwnShape = tuple[int | str, ...] | Callable[[tuple[int, ...], dict[str, Any]], tuple[int, ...]]


class Kind(NamedTuple):
    """What a name in `state_kinds` stands for."""

    granularity: Granularity
    sign: str | None = None
    """If set, `state_format` applies, with the codec for "signed" or for "positive" values. Otherwise it is fp32."""
    starts_from_weight: bool = False
    is_master: bool = False


KINDS = {
    "signed": Kind(Granularity.ELEMENT, "signed"),
    "positive": Kind(Granularity.ELEMENT, "positive"),
    "weight": Kind(Granularity.ELEMENT, starts_from_weight=True),  # Rounding would lose its small increments.
    "matrix": Kind(Granularity.ELEMENT),
    "row": Kind(Granularity.ROW),
    "column": Kind(Granularity.COLUMN),
    "tensor": Kind(Granularity.TENSOR),
    "optimizer": Kind(Granularity.GLOBAL),
}


@dataclass(frozen=True)
class StateSpec:
    """A rule or an option declares the fields before `format`. `StateSchema` sets the others for each layout."""

    name: str
    kind: Kind
    initial: float | str = 0
    switch: str | None = None
    restarts_count: bool = False
    variance_of: tuple[str, str] | None = None
    shape: OwnShape | None = None
    is_cumulative: bool = False
    """`StateKind` in fused_optim/rule.py, the public form of a declaration, describes these six."""
    fixed_shape: tuple[int, ...] = ()
    """For state that does not depend on the parameter's shape."""
    is_required: bool = False
    """Whether a checkpoint that lacks it is corrupt. Otherwise it restarts from `initial`."""
    format: Format = field(default=FORMATS["fp32"], repr=False)
    key: str = ""
    """The checkpoint key of its values or codes. The default is `name`."""
    aux_key: str | None = None
    """The checkpoint key of its scales."""
    is_paged: bool = False
    """Whether it is in pinned host memory when its parameter is on a GPU."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", self.key or self.name)
        if self.kind.sign and not self.is_moment:
            raise ValueError(f"the state {self.name!r} has sign={self.kind.sign!r}, but only a moment can be quantized")

    @cached_property
    def granularity(self) -> Granularity:
        """That of its kind."""
        return self.kind.granularity

    @cached_property
    def is_moment(self) -> bool:
        """Whether it has a value per element, and is not a master."""
        return self.granularity is Granularity.ELEMENT and not self.kind.is_master

    @property
    def torch_key(self) -> str:
        """Its key in torch's optimizers, which store a mean square in place of a variance."""
        return self.variance_of[0] if self.variance_of else self.name

    @property
    def mean_name(self) -> str | None:
        """For a variance: the name of its mean."""
        return self.variance_of[1] if self.variance_of else None

    @property
    def tag(self) -> str:
        """Identifies its key and format. It is interned, so that the extension can compare addresses."""
        return sys.intern(f"{self.key} as {self.format.name}")

    @cached_property
    def meta_key(self) -> str | None:
        """For packed codes: the key of the meta tensor with the values' shape and strides. It is not saved."""
        return f"{self.key}_outline" if self.format.is_packed else None

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The key of each tensor of its `Encoded`."""
        return tuple(filter(None, (self.key, self.aux_key, self.meta_key)))

    def get_reduced_dims(self, ndim: int) -> list[int]:
        """For factored state: the dimensions of the parameter that it lacks, in descending order."""
        return [ndim - 1] * (not self.granularity.has_columns) + [ndim - 2] * (not self.granularity.has_rows)

    def get_shape(self, param_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of its decoded values."""
        if self.granularity.is_scalar:
            return self.fixed_shape
        reduced_dims = self.get_reduced_dims(len(param_shape))
        return tuple(size for dim, size in enumerate(param_shape) if dim not in reduced_dims)

    def to_entries(self, encoded: Encoded) -> dict[str, Tensor]:
        """Returns the tensors of `encoded` by key."""
        return {key: tensor for key, tensor in zip(self.keys, encoded[1:], strict=False) if tensor is not None}

    def from_entries(self, entries: State) -> Encoded:
        """The inverse of `to_entries`."""
        return Encoded(self.format, *map(entries.__getitem__, self.keys))

    def decode_to_entries(self, encoded: Encoded, device: torch.device) -> dict[str, Tensor]:
        """For an fp32 spec: the entries for `encoded`, which is decoded on `device` unless it is fp32 already."""
        return {self.key: encoded.data if encoded.format == self.format else encoded.to(device).decode()}


STEP = StateSpec("step", KINDS["tensor"])
MASTERS = {
    torch.float16: StateSpec("master", Kind(Granularity.ELEMENT, starts_from_weight=True, is_master=True)),
    torch.bfloat16: StateSpec(
        "master_remainder",
        Kind(Granularity.ELEMENT, is_master=True),
        format=Format("int16", torch.int16, None, 0, False),
    ),
}
MASTER_KEYS = frozenset(spec.key for spec in MASTERS.values())
MASTER_FORMATS = {torch.float16: FORMATS["fp16_master"], torch.bfloat16: FORMATS["bf16_remainder"]}
"""Each decodes a weight together with its master."""
