"""The tensor that represents a quantized or paged moment in `optimizer.state`."""

import weakref
from functools import partial
from operator import mul
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fused_optim.state.dim_order import get_dim_order, has_dim_order
from fused_optim.state.moment_store import MomentStore
from mta.formats.encoded import FORMATS, PLAIN_FORMATS, Encoded

aten = torch.ops.aten
_COPY_OPS = (aten._to_copy.default, aten.clone.default, aten._pin_memory.default)
_NO_MEMORY_ERROR = "a quantized or paged moment has no memory that holds its values; decode() gives a tensor that has"


class MomentTensor(Tensor):
    """A quantized or paged moment that behaves like an fp32 tensor of its parameter's shape.

    Reading decodes it. Writing in place, also through a view, encodes the blocks that changed. A copy or a
    move to another device stays compressed until it is written, and every other result is a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __slots__ = ("_store", "whole_store")

    _store: MomentStore
    whole_store: MomentStore | None
    """The same, unless this is a view of a part or in another shape. The extension reads it."""

    def __new__(cls, store: MomentStore, view: Tensor | None = None) -> "MomentTensor":
        """`view` gives the shape, strides, offset and dtype. By default they are those of the whole moment."""
        like = store.encoded.template
        whole = (like.shape, like.stride(), 0, store.dtype)
        requested = whole if view is None else (view.shape, view.stride(), view.storage_offset(), view.dtype)
        with torch.inference_mode(False):  # torch rejects an inference tensor as the view of a normal one.
            self = Tensor._make_wrapper_subclass(cls, *requested[:3], dtype=requested[3], device=store.device)
        # Code that gets past dispatch would otherwise follow a null pointer.
        torch._C._set_storage_data_ptr_access_error_msg(Tensor.untyped_storage(self)._cdata, _NO_MEMORY_ERROR)
        self._store, self.whole_store = store, store if requested == whole else None
        return self

    @property
    def store(self) -> MomentStore:
        """The store that holds the moment now. A step that converts the moment makes a new one."""
        while successor := self._store.successor:
            self._store, self.whole_store = successor, self.whole_store and successor
        return self._store

    def redirect_to(self, successor: "MomentTensor") -> bool:
        """Makes this tensor and its views show the moment that has replaced it. Returns whether that was possible."""
        own, other = ((each.shape, each.stride(), each.device) for each in (self, successor))
        if self.whole_store and own == other:
            self.store.redirect_to(successor.store)
        return self.store is successor.store

    def decode(self) -> Tensor:
        """The values, as a plain tensor with memory of its own."""
        return _DecodedCopy(self).values

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"MomentTensor({self.decode()!r}, format={self.store.encoded.format.name!r})"

    def __format__(self, spec: str) -> str:
        return format(self.decode(), spec) if spec or not self.dim() else repr(self)

    def share_memory_(self) -> "MomentTensor":
        for tensor in self.store.encoded.get_tensors():
            tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.store.encoded.data.is_shared())

    def tolist(self) -> Any:
        return self.decode().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, because a write to this copy could not reach the moment."""
        array = self.decode().numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @property
    def data(self) -> Tensor:
        """A view of the same moment. Assigning a tensor to it replaces the moment."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, MomentTensor):
            value = MomentTensor(MomentStore(None, _wrap_plain_values(value.detach()), value.device))
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._store, self.whole_store = value.store, value.whole_store

    def untyped_storage(self) -> torch.UntypedStorage:
        """It has no memory. But offloading code frees and refills storage with `resize_`, which moves the codes."""
        storage = super().untyped_storage()
        storage.resize_ = partial(_resize_storage, weakref.ref(self.store))  # type: ignore[method-assign]
        return storage

    def _can_stay_compressed(self) -> bool:
        return self.whole_store is not None and self.store.is_compressed

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, ops such as reshape arrive here whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view:
            return _dispatch_view(func, args, kwargs)
        if func in _COPY_OPS and _keeps_codes(args[0], kwargs):
            device, is_pinned = kwargs.get("device") or args[0].device, func is aten._pin_memory.default
            is_pinned |= bool(kwargs.get("pin_memory"))
            return MomentTensor(args[0].store.copy_to(device, kwargs.get("non_blocking", False), is_pinned))
        if func is aten.copy_.default and _copy_codes(*args, **kwargs):
            return args[0]
        if func is aten.is_pinned.default:
            return args[0].is_cpu and args[0].store.encoded.data.is_pinned()
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            if func.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
                args[0].data = func(args[0].decode(), *tree_map_only(cls, cls.decode, args[1:]), **kwargs)
            else:
                args[0].data = _dispatch_view(func, args, kwargs)
            return args[0]
        return _run_on_decoded_values(func, args, kwargs)


class _DecodedCopy:
    """A plain copy of a MomentTensor, within a copy of the blocks that it touches."""

    def __init__(self, tensor: MomentTensor) -> None:
        start = int(tensor.storage_offset())
        extent = 1 + sum(map(mul, tensor.shape, tensor.stride())) - sum(tensor.stride()) if tensor.numel() else 0
        self.tensor = tensor
        size, stored_size = tensor.itemsize, tensor.store.dtype.itemsize  # They differ for a view as another dtype.
        touched = start * size // stored_size, -(-(start + extent) * size // stored_size)
        self.elements = tensor.store.round_to_blocks(*touched) if extent else slice(0, 0)
        self.blocks = tensor.store.read(self.elements)
        offset = extent and start - self.elements.start * stored_size // size
        self.values = _view_storage(self.blocks, tensor, offset)

    def write_back(self) -> None:
        # Another argument of the same op may have changed other elements of these blocks meanwhile.
        current = _DecodedCopy(self.tensor)
        current.values.copy_(self.values)
        self.tensor.store.write(self.elements, current.blocks)


def _view_storage(memory: Tensor, like: Tensor, offset: int) -> Tensor:
    """A view of the storage of `memory`, with the dtype, the shape and the strides of `like`."""
    if memory.dtype == like.dtype:
        return memory.as_strided(like.shape, like.stride(), offset)
    return memory.new_empty(0, dtype=like.dtype).set_(memory.untyped_storage(), offset, like.shape, like.stride())


def _wrap_plain_values(values: Tensor) -> Encoded:
    """Shares their memory where it can, as `.data` does in torch. A copy that does not block may yet fill it."""
    if values.dtype not in (*PLAIN_FORMATS, torch.complex64) or not has_dim_order(values, get_dim_order(values)):
        values = values.to(torch.complex64 if values.is_complex() else torch.float32, copy=True)
    return Encoded(PLAIN_FORMATS.get(values.dtype, FORMATS["fp32"]), values)


def _keeps_codes(tensor: MomentTensor, options: dict[str, Any]) -> bool:
    memory_format = options.get("memory_format") or torch.preserve_format
    return (
        tensor._can_stay_compressed()
        and (options.get("device") or tensor.device).type in ("cpu", "cuda")
        and options.get("dtype") in (None, tensor.dtype)
        and (memory_format is torch.preserve_format or tensor.is_contiguous(memory_format=memory_format))
    )


def _copy_codes(target: Tensor, source: Tensor, non_blocking: bool = False) -> bool:
    """Returns whether `copy_` needs no decoding, and is done."""
    if not (isinstance(target, MomentTensor) and isinstance(source, MomentTensor) and target.shape == source.shape):
        return False
    is_whole = target._can_stay_compressed() and source._can_stay_compressed()
    return is_whole and target.store.copy_from(source.store, non_blocking)


def _resize_storage(reference: "weakref.ref[MomentStore]", byte_count: int) -> None:
    """Codes cannot be refilled exactly from a copy of their values, so they wait on the host."""
    if store := reference():
        (store.reload if byte_count else store.offload)()


def _dispatch_view(func: Any, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    whole = torch.empty(tensor.store.encoded.template.numel(), dtype=tensor.store.dtype, device="meta")
    views = func(_view_storage(whole, tensor, tensor.storage_offset()), *rest, **kwargs)
    if any(view.is_conj() or view.is_neg() for view in tree_leaves(views)):
        return func(tensor.decode(), *rest, **kwargs)
    return tree_map(lambda view: MomentTensor(tensor.store, view), views)


def _get_written_arguments(func: Any, args: Any, kwargs: Any) -> list[Any]:
    if func.namespace == "c10d":  # Collectives do not declare what they write.
        return tree_leaves((args, kwargs))
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return tree_leaves([given.get(argument.name) for argument in func._schema.arguments if argument.is_write])


def _run_on_decoded_values(func: Any, args: Any, kwargs: Any) -> Any:
    decoded = {id(leaf): _DecodedCopy(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, MomentTensor)}
    plain_args, plain_kwargs = tree_map_only(MomentTensor, lambda leaf: decoded[id(leaf)].values, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func.namespace == "c10d":
        dist.Work.unbox(tree_leaves(result)[-1]).wait()
    written = [decoded[id(leaf)] for leaf in _get_written_arguments(func, args, kwargs) if id(leaf) in decoded]
    for each in written:
        each.write_back()
    originals = {id(each.values): each.tensor for each in written}
    return tree_map_only(Tensor, lambda leaf: originals.get(id(leaf), leaf), result)
