"""Replaces the CUDA kernels of torch's own ops with its CPU kernels, which run on the same memory."""

import ctypes
import traceback
import warnings
from functools import cache, partial

import torch
from torch import Tensor

from tests import cuda_emulator
from tests.cuda_emulator import op_constraints

CPU = torch.device("cpu")

# These only allocate, copy bytes or read metadata, which the emulator's runtime supports.
NATIVE_OPS = {
    "_efficientzerotensor", "_local_scalar_dense", "_pin_memory", "empty", "empty_strided", "is_pinned", "is_set_to",
    "record_stream", "resize_", "set_",
}  # fmt: skip

# The registrations last as long as their library, and a graph may call a captured op at any time.
_keepalive = []


def replace_cuda_kernels():
    _keepalive.append(library := torch.library.Library("aten", "IMPL"))
    # copy_ has one kernel for all devices.
    names = ["aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden.
        for name in names:
            packet, _, overload = name.removeprefix("aten::").partition(".")
            if name.startswith("aten::") and packet not in NATIVE_OPS:
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not op.is_view:
                    library.impl(op, partial(_dispatch_op, op), "CUDA", allow_override=True)
    torch._C._cuda_sleep = _sleep
    # These backends have no CPU kernels, so attention uses the math backend.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)


def _get_raw_stream(index):
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(index))


def _sleep(cycles):
    cuda_emulator.library.emulator_sleep(_get_raw_stream(torch.cuda.current_device()), ctypes.c_long(cycles))


def _map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    return value


def _collect_tensors(value):
    tensors = []
    _map_tensors(tensors.append, value)
    return tensors


def _make_host_alias(tensor):
    """Returns a CPU tensor that aliases `tensor`. Like a CUDA graph, it does not keep the memory alive."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():  # It may be an `out`, which the op resizes.
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    address = torch._C._data_address(tensor)  # data_ptr() would count as a write.
    storage = torch._C._construct_storage_from_data_pointer(address, CPU, tensor.untyped_storage().nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _make_host_generator(generator):
    """Derives a CPU generator from a CUDA generator's seed and offset, without advancing the default CPU generator."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)))


@cache
def _get_tensor_only_indices(op):
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return set()
    return {index for index, argument in enumerate(op._schema.arguments) if isinstance(argument.type, torch.TensorType)}


def _wrap_numbers(op, args, dtype_source):
    """torch wraps a number in a tensor for some ops, and unwraps it when it calls a Python kernel."""
    return [
        torch.tensor(argument, dtype=torch.result_type(dtype_source, argument), device=CPU)
        if isinstance(argument, int | float | complex) and index in _get_tensor_only_indices(op)
        else argument
        for index, argument in enumerate(args)
    ]


def _materialize_outputs(op, args, kwargs):
    """Materializes the copy-on-write tensors that `op` mutates. That may queue a copy, so call it before any wait."""
    arguments_by_name = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    mutated = [
        arguments_by_name.get(argument.name)
        for argument in op._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    for tensor in _collect_tensors(mutated):
        if tensor.is_cuda and tensor.layout == torch.strided:
            with torch.cuda.device(tensor.device):  # As in torch's ops, which ignore the storage's Python attributes.
                torch.UntypedStorage.data_ptr(tensor.untyped_storage())


def _is_dense(tensor):
    return tensor.layout == torch.strided and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _is_memcpy(op, args, devices):
    """Whether torch's own `copy_` calls cudaMemcpyAsync for these arguments, and launches no kernel."""
    if op is not torch.ops.aten.copy_.default or len(devices) > 1:
        return False
    target, source = args[:2]
    return (target.shape, target.dtype) == (source.shape, source.dtype) and _is_dense(target) and _is_dense(source)


def _is_fill(op, args):
    return op in (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default) and _is_dense(args[0]) and args[0].numel()


def _queue_fill(op, target, *value):
    """A fill reads no device memory, so it can be queued on the stream like one of our launches."""
    element, index = op(torch.empty((), dtype=target.dtype, device=CPU), *value), target.device.index
    cuda_emulator.library.emulator_queue_fill(
        _get_raw_stream(index), index, ctypes.c_void_p(target.data_ptr()), ctypes.c_long(target.numel()),
        ctypes.c_void_p(element.data_ptr()), ctypes.c_long(target.itemsize),
    )  # fmt: skip
    return target


def _dispatch_op(op, *args, **kwargs):
    tensors = _collect_tensors((args, kwargs))
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if tensor.is_cuda))
    if not devices:
        raise NotImplementedError(f"the emulator cannot run {op}, which takes no CUDA tensor")
    if op_constraints.uses_foreach_slow_path(op, tensors):
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    device = devices[0]
    op_constraints.check_devices(op, args, tensors, device)
    args = _wrap_numbers(op, args, tensors[0])
    _materialize_outputs(op, args, kwargs)
    is_capturing = cuda_emulator.library.emulator_is_capturing(_get_raw_stream(device.index), device.index)
    if not is_capturing and _is_memcpy(op, args, devices):
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if not is_capturing and _is_fill(op, args):
        return _queue_fill(op, *args, **kwargs)
    if op_constraints.requires_host_sync(op, args):
        # torch and the runtime then raise under the sync debug mode, and during a capture.
        torch.cuda.current_stream(device).synchronize()
    if is_capturing:
        op_constraints.check_capturable(op, tensors)
        return _capture_op(op, args, kwargs, device)
    for input_device in devices:
        if cuda_emulator.library.emulator_drain_stream(_get_raw_stream(input_device.index), input_device.index):
            raise RuntimeError("CUDA error: a kernel's threads wait at a barrier that some of them never reach")
    if torch.Tag.nondeterministic_seeded in op.tags and op_constraints.has_generator_argument(op):
        kwargs["generator"] = _make_host_generator(
            kwargs.get("generator") or torch.cuda.default_generators[device.index]
        )
    return _run_on_host(op, args, kwargs, device)


def _run_on_host(op, args, kwargs, device):
    originals = {}

    def to_host(tensor):
        alias = _make_host_alias(tensor)
        originals[id(alias)] = tensor, alias
        return alias

    def to_device(result):
        if id(result) in originals:
            tensor = originals[id(result)][0]
            if tensor.shape != result.shape:
                values = result.clone()
                _make_host_alias(tensor.resize_(result.shape)).copy_(values)
            return tensor
        if result.layout != torch.strided:
            return result.to(device)
        tensor = _empty_like(result, device)
        _make_host_alias(tensor).copy_(result)
        return tensor

    return _map_tensors(to_device, op(*_map_tensors(to_host, args), **_map_tensors(to_host, kwargs)))


def _capture_op(op, args, kwargs, device):
    """Adds `op` to the graph without running it. Its outputs are uninitialized until a replay."""
    returns = op._schema.returns
    if not returns:
        results = None
    elif returns[0].alias_info:
        mutated = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out] or args[:1]
        results = mutated[0] if len(mutated) == 1 else tuple(mutated)
    else:
        meta_args, meta_kwargs = _map_tensors(
            lambda tensor: _empty_like(tensor, "meta") if tensor.is_cuda else tensor, (args, kwargs)
        )
        results = _map_tensors(partial(_empty_like, device=device), op(*meta_args, **meta_kwargs))
    outputs = (
        [_make_host_alias(tensor) for tensor in _collect_tensors(results)]
        if returns and not returns[0].alias_info
        else []
    )
    # A kernel takes a CPU scalar by value. Only a copy reads host memory again at each replay.
    is_copy = op is torch.ops.aten.copy_.default
    args, kwargs = _map_tensors(
        lambda tensor: _make_host_alias(tensor) if tensor.is_cuda or is_copy else tensor.clone(), (args, kwargs)
    )

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def replay():
        try:
            with torch.inference_mode():
                for output, values in zip(outputs, _collect_tensors(op(*args, **kwargs)), strict=False):
                    output.copy_(values)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    _keepalive.append(replay)
    cuda_emulator.library.emulator_capture_torch_op(_get_raw_stream(device.index), replay)
    return results
