"""A device that is not the CPU, though it computes there. Importing this changes the process.

Like a GPU, it fails on mixed devices. Like MPS, it has no float64. `reads` has an entry for each
time that the host would have to wait for it.
"""

import traceback
from functools import partial

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

_module = _DummyBackendModule()
_module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
_setup_privateuseone_for_python_backend("second", _module)
DEVICE, reads = torch.device("second", 0), []
aten, _CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = aten.set_.source_Storage_storage_offset
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}


def _on_host(value):
    """The same memory, as a tensor of the CPU."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    memory = getattr(value.untyped_storage(), "host", torch.UntypedStorage())
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(memory, *layout)


def _labelled(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, len(memory))
    storage.host = memory
    return storage


def _on_device(value, into=None):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.float64:
        raise TypeError("This device has no float64.")
    storage = _labelled(value.untyped_storage())
    into = torch._C._acc.create_empty_tensor((0,), value.dtype) if into is None else into
    return _SET.redispatch(_CPU, into, storage, value.storage_offset(), value.shape, value.stride())


def _note_read():
    frames = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
    caller = next(frame for frame in reversed(frames) if frame.filename != __file__)
    reads.append(f"{caller.filename}:{caller.lineno}")


def _each(change, value):
    if type(value) is dict:
        return {key: _each(change, own) for key, own in value.items()}
    return (
        type(value)(_each(change, v) for v in value)
        if type(value) in (list, tuple)
        else change(value)
    )


def _run(op, *args, **kwargs):
    pairs = []

    def hosted(value):
        twin = _on_host(value)
        if isinstance(value, torch.Tensor):
            pairs.append((value, twin))
        return twin

    host_args, host_kwargs = _each(hosted, (args, kwargs))
    given = [tensor for tensor, _ in pairs]
    if op.overloadpacket in _INDEXING:  # a GPU takes indices from the host
        indices = [index for index in args[1] if index is not None]
        given = [tensor for tensor in given if not any(tensor is index for index in indices)]
        waits = any(index.dtype == torch.bool and not index.is_cpu for index in indices)
    else:
        waits = _WAITING & {*op.tags}
    if any(tensor.is_cpu and tensor.ndim for tensor in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    if waits:
        _note_read()
    if op is aten.remainder.Tensor_out:  # whose number arrives unwrapped
        host_args = [*map(torch.as_tensor, host_args)]
    result = op(*host_args, **host_kwargs)
    for tensor, twin in pairs if op._schema.is_mutable else ():  # an `out` may have been resized
        if _layout(twin) != _layout(tensor):
            _on_device(twin, tensor)
    originals = {id(twin): tensor for tensor, twin in pairs}
    return _each(lambda v: originals[id(v)] if id(v) in originals else _on_device(v), result)


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


def _copy(source, target, non_blocking=False):
    if target.is_cpu and source.numel():
        _note_read()
    _on_host(target).copy_(_on_host(source))
    return target


def _set_storage(tensor, storage, offset, shape, stride=()):
    return _SET.redispatch(_CPU, tensor, storage, offset, shape, stride)


_every, _own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every.fallback(_run, "PrivateUse1")
_own.impl("_copy_from", _copy, "PrivateUse1")
_own.impl(_SET, _set_storage, "PrivateUse1")
for _op in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
    _own.impl(_op.default, partial(_op.default.redispatch, _CPU), "PrivateUse1")
for _op in (aten.convolution, aten.convolution_backward):
    _own.impl(_op.default, partial(_run, _op.default), "PrivateUse1")

# Whole storages would need an allocator, which Python cannot give.
_clone, _cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu
torch.UntypedStorage.clone = lambda s: (
    _labelled(_clone(s.host)) if hasattr(s, "host") else _clone(s)
)
torch.UntypedStorage.cpu = lambda s: _cpu(getattr(s, "host", s))
# So that a model keeps its parameter objects when it moves, as it does on a GPU.
torch.__future__.set_swap_module_params_on_conversion(True)
