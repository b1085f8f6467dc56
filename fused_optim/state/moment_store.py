"""Holds one moment as the kernels keep it, and reads and writes ranges of it as fp32 values."""

import weakref

import torch
from torch import Tensor

from fused_optim.cuda_graphs import is_capturing
from fused_optim.state.spec import StateSpec
from fused_optim.state.variance import add_mean_square
from fused_optim.streams import record_current_stream
from mta.formats.encoded import FORMATS, Encoded, convert_format
from mta.runtime.copy_on_write import materialize


def _flatten_in_memory_order(dense: Tensor) -> Tensor:
    """A view of the elements in the order in which they lie in memory."""
    return dense.as_strided((dense.numel(),), (1,))


def _loses_edit(before: Tensor, edited: Tensor, rounded: Tensor) -> bool:
    """True of a change finer than the codes, such as a slow decay, and of negative values in a positive format."""
    error, change = ((edited - other).nan_to_num(0, 0, 0).abs().sum() for other in (rounded, before))
    return bool(error > change / 4)


class MomentStore:
    """What a MomentTensor and its views share. A range counts elements in memory order."""

    # A step reads two of these for each moment, and reads slots without a dict lookup.
    __slots__ = (
        "__weakref__", "_is_copy", "_is_offloaded", "_mean_square", "device", "encoded", "is_captured", "mean", "spec",
        "successor", "tag",
    )  # fmt: skip

    def __init__(self, spec: StateSpec | None, encoded: Encoded, device: torch.device) -> None:
        """`spec` is None for plain values, which the next step converts. Paged codes are not on `device`."""
        self.spec, self.encoded, self.device = spec, encoded, device
        self.tag = spec and spec.tag
        self.mean: MomentStore | None = None
        """Set if this store keeps a variance, and shows it as a mean square."""
        self._mean_square: weakref.ref[MomentStore] | None = None
        self.successor: MomentStore | None = None
        """The store that has replaced it, if a step has converted the moment."""
        self.is_captured = False
        """Whether a CUDA graph holds the address of its codes."""
        self._is_copy = self._is_offloaded = False

    @property
    def is_compressed(self) -> bool:
        """Whether its fp32 values would take more memory, or would not give its codes again."""
        return self.spec is not None and (self.encoded.format != FORMATS["fp32"] or self.mean is not None)

    def copy_to(self, device: torch.device, non_blocking: bool = False, pin_memory: bool = False) -> "MomentStore":
        """Returns a store with the same codes. It turns to fp32 when it is written, so computing with it is exact."""
        # A copy of paged codes within the host's memory would not wait for the GPU.
        tensors = [each.to(self.device).to(device, None, non_blocking, True) for each in self.encoded.get_tensors()]
        encoded = self.encoded.replace_tensors([each.pin_memory() for each in tensors] if pin_memory else tensors)
        copy = MomentStore(self.spec, encoded, encoded.data.device)
        copy._is_copy = True
        copy.mean = self.mean and self.mean.copy_to(device, non_blocking, pin_memory)
        copy.tag = None if self.is_paired else self.tag  # Without a tag, the next step pairs the stores again.
        return copy

    def copy_from(self, source: "MomentStore", non_blocking: bool) -> bool:
        """Takes the codes of `source`, if they have the same format and order. Returns whether they do."""
        if not (self.spec and source.spec) or (self.is_paired and self._must_keep_codes()):
            return False
        if self.spec.tag != source.spec.tag or self.encoded.template.stride() != source.encoded.template.stride():
            return False
        if self.is_paired:  # The other store of the pair keeps its values.
            self.successor, self.tag = source.copy_to(self.device, non_blocking), None
            self.successor.tag = None
            return True
        self.reload()
        for target, tensor in zip(self.encoded.get_tensors(), source.encoded.get_tensors(), strict=True):
            materialize(target).copy_(tensor.to(source.device), non_blocking)
        return True

    def has_same_codes(self, other: "MomentStore") -> bool:
        """On a GPU this synchronizes, unless `other` is this store."""
        pairs = zip(self.encoded.get_tensors(), other.encoded.get_tensors(), strict=True)
        return self is other or (
            self.encoded.format == other.encoded.format and all(torch.equal(x, y.to(x.device)) for x, y in pairs)
        )

    def offload(self) -> None:
        """Moves the codes from the GPU to the host until `reload`. A step reloads them too."""
        if self.encoded.data.is_cuda:
            record_current_stream(self.encoded.get_tensors())
            self.encoded, self._is_offloaded = self.encoded.to(torch.device("cpu")), True

    def reload(self) -> None:
        """Undoes `offload`."""
        if self._is_offloaded:
            self.encoded, self._is_offloaded = self.encoded.to(self.device), False

    def redirect_to(self, successor: "MomentStore") -> None:
        """Makes every holder of this store read and write `successor`."""
        # One with other codes stays as it is, since it may also be in the state of another parameter.
        if self.spec is None or self.encoded.data is successor.encoded.data:
            successor.is_captured = self.is_captured
            self.successor, self.tag = successor, None

    def set_mean(self, mean: "MomentStore") -> None:
        """Makes this store, which keeps a variance around `mean`, read as a mean square."""
        self.mean, mean._mean_square = mean, weakref.ref(self)

    @property
    def dtype(self) -> torch.dtype:
        """That of the values which it reads and writes."""
        return torch.complex64 if self.encoded.data.is_complex() else torch.float32

    @property
    def is_paired(self) -> bool:
        """Whether it is a variance or the mean of one, so that the values of two stores depend on each other."""
        return self.mean is not None or self._mean_square is not None

    def round_to_blocks(self, start: int, end: int) -> slice:
        """The smallest range around these elements that can be read and written."""
        block = max(self.encoded.format.block_size, 1)
        return slice(start // block * block, min(-(-end // block) * block, self.encoded.template.numel()))

    def _slice(self, elements: slice) -> Encoded:
        format, codes, scales, _ = self.encoded
        if format.is_blockwise and scales is not None:
            scales = scales[elements.start // format.block_size : format.get_scale_count(elements.stop)]
        if format.is_packed:
            meta = torch.empty(elements.stop - elements.start, device="meta")
            return Encoded(format, codes[elements.start // 2 : (elements.stop + 1) // 2], scales, meta)
        return Encoded(format, _flatten_in_memory_order(codes)[elements], scales)

    def read(self, elements: slice) -> Tensor:
        """A flat copy. Paged codes come to the GPU on the current stream, and so after the steps that write them."""
        values = self._slice(elements).to(self.device).decode()
        if self.mean is None:
            return values
        around = self.mean.round_to_blocks(elements.start, elements.stop)
        return add_mean_square(values, self.mean.read(around)[elements.start - around.start :][: len(values)], 1)

    def write(self, elements: slice, values: Tensor) -> None:
        """Sets a range of whole blocks. If the codes cannot hold the edit, the moment turns to fp32."""
        self.reload()
        # An edit to these would change other values too, so they stay in fp32 until the next step converts them.
        if self.is_paired or self.encoded.format.is_tensorwise or (self._is_copy and not self._must_keep_codes()):
            if not is_capturing() and torch.equal(values, self.read(elements)):
                return
            self._convert_to_fp32()
        for tensor in self.encoded.get_tensors():
            materialize(tensor)
        old = self._slice(elements)
        if old.auxiliary_tensor is None:
            old.data.copy_(values)
            return
        new = old.replace_tensors(
            [torch.empty_like(old.data, device=self.device), torch.empty_like(old.auxiliary_tensor)]
        )
        convert_format(Encoded(FORMATS["fp32"], values), new)
        # Rounding a block again can move its values, so one that has not changed keeps its codes and its scale.
        block = old.format.block_size
        before = self.read(elements)
        changed = values.view(torch.int32) != before.view(torch.int32)
        changed_blocks = torch.nn.functional.pad(changed, (0, -len(values) % block)).view(-1, block).any(1)
        in_changed_block = changed_blocks.repeat_interleave(block)[: len(values)]
        if not self._must_keep_codes() and _loses_edit(before, values, new.decode().where(in_changed_block, values)):
            self._convert_to_fp32()
            self._slice(elements).data.copy_(values)
            return
        is_new_code = in_changed_block[::2] if old.format.is_packed else in_changed_block
        old.data.copy_(new.data.where(is_new_code, old.data.to(self.device)))
        old.auxiliary_tensor.copy_(new.get_tensors()[1].where(changed_blocks, old.auxiliary_tensor))

    def _must_keep_codes(self) -> bool:
        """Whether a graph or another process uses them."""
        if self.device.type == "cuda":
            return self.is_captured or is_capturing()
        return bool(self.encoded.data.is_shared())

    def _convert_to_fp32(self) -> None:
        if self._must_keep_codes():
            raise RuntimeError(
                "this moment cannot be edited in place, because a CUDA graph or another process would miss the edit. "
                "Put a new tensor under its key, take a step, and then capture or share it again"
            )
        if (mean_square := self._mean_square and self._mean_square()) and mean_square.mean is self:
            mean_square._convert_to_fp32()
        like = self.encoded.template
        values = self.read(slice(0, like.numel())).as_strided(like.shape, like.stride())
        record_current_stream(self.encoded.get_tensors())
        self.encoded = Encoded(FORMATS["fp32"], values)
        self.spec = self.tag = self.mean = self._mean_square = None
        self._is_copy = False
