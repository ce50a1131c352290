"""Reducers for NumPy's arrays and PyTorch's tensors. Neither is imported until one is passed."""

from __future__ import annotations

import copyreg
import ctypes
import sys
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

from yatta._wire.shared_buffers import LARGE_BYTES


def reducer_for(kind: type, protocol: int) -> Callable[[Any], Any] | None:
    """The reducer for exactly an array or a tensor. Subclasses keep their own pickling.

    A `Parameter` needs none, because PyTorch pickles it as a plain tensor and a flag.
    """
    if _is_class(kind, "numpy", "ndarray"):
        return lambda array: _reduce_array(array, protocol)
    if _is_class(kind, "torch", "Tensor"):
        return _reduce_tensor
    return None


def _is_class(kind: type, module: str, name: str) -> bool:
    # The name is compared first, because looking into a lazy module would import it.
    return kind.__name__ == name and kind is getattr(sys.modules.get(module), name, None)


def _reduce_array(array: Any, protocol: int) -> Any:
    """Pickle a read-only NumPy array so that the receiver gets a writable one."""
    return NotImplemented if array.flags.writeable else array.copy("K").__reduce_ex__(protocol)


def reduce_to_view(value: Any) -> Any:
    """Pickle a NumPy array so that it loads as a read-only view of an out-of-band buffer.

    NumPy itself would copy one that has gaps or holds dates into the pickle.
    """
    kind = type(value)
    is_array = _is_class(kind, "numpy", "ndarray") or _is_class(kind, "numpy", "memmap")
    if not is_array or value.dtype.hasobject or not value.nbytes:
        return NotImplemented
    numpy, order = sys.modules["numpy"], "F" if value.flags.fnc else "C"
    memory = memoryview(numpy.asarray(value).ravel(order).view("u1")).toreadonly()
    return _rebuild_view, (value.dtype, value.shape, order, PickleBuffer(memory))


def _rebuild_view(dtype: Any, shape: tuple[int, ...], order: str, memory: memoryview) -> Any:
    return sys.modules["numpy"].frombuffer(memory, dtype).reshape(shape, order=order)


def _reduce_tensor(tensor: Any) -> Any:
    """Give pickle a tensor's memory as a buffer. PyTorch would copy its whole storage in band.

    As with plain pickle, views of one storage arrive as independent tensors.
    """
    if not _is_plain(tensor):
        return NotImplemented
    data = tensor
    if _extent_bytes(tensor) > 2 * tensor.nbytes + LARGE_BYTES:
        data = tensor.detach().clone()  # it is mostly gaps, as a column of a matrix is
    memory: Any = (ctypes.c_char * _extent_bytes(data)).from_address(data.data_ptr())
    memory.owner = data  # the buffer is read after this returns, and the tensor may be temporary
    # The dtype is pickled as a name in `torch`, so a load knows of the import before it rebuilds.
    arguments = data.dtype, tuple(data.shape), data.stride(), tensor.requires_grad
    attributes = vars(tensor) or None
    return _rebuild_tensor, (*arguments, PickleBuffer(memory)), attributes, None, None, _restore


def _is_plain(tensor: Any) -> bool:
    """Whether its memory, dtype, shape and strides say all that there is to say of its values."""
    torch = sys.modules["torch"]
    if (
        not tensor.is_cpu
        or tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor._backward_hooks  # PyTorch warns that they are dropped
        or any(getattr(tensor, "names", ()))
        or torch.Tensor in copyreg.dispatch_table
    ):
        return False
    if not tensor.numel():
        return True
    # A storage can be freed or shrunk under its tensor, and reading past its end would crash.
    end = tensor.storage_offset() * tensor.element_size() + _extent_bytes(tensor)
    return bool(tensor.data_ptr() and end <= tensor.untyped_storage().nbytes())


def _extent_bytes(tensor: Any) -> int:
    """The length of the memory from a tensor's first element to its last."""
    if not tensor.numel():
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int((1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size())


def _rebuild_tensor(
    dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool, memory: Any
) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    storage = tensor.untyped_storage()
    if len(memory):
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        if len(memory) < LARGE_BYTES:
            storage = storage.clone()  # only memory that PyTorch has allocated can be resized
    return tensor.set_(storage, 0, shape, strides).requires_grad_(requires_grad)


def _restore(tensor: Any, attributes: dict[str, Any]) -> None:
    """Set a tensor's attributes. Its own `__setstate__` is for a different format."""
    vars(tensor).update(attributes)
