"""Finds an array's memory through DLPack, or through dpctl's interface."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple, Protocol

from .errors import ArgumentError


class Array(Protocol):
    """A NumPy, PyTorch or CuPy array, or any other that speaks DLPack."""

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any: ...


class View(NamedTuple):
    """An array's elements, which stay where they are for as long as `capsule` lives."""

    address: int
    length: int
    type_name: str
    nbytes: int
    device: str
    capsule: object


def view(array: Array, name: str, writes: bool) -> View:
    """On a GPU, the array's owner orders its work before the default stream."""
    if not hasattr(array, "__dlpack__"):
        raise ArgumentError(f"{name} is a {type(array).__name__}, which does not speak DLPack")
    # dpnp's DLPack refuses arrays outside the default context.
    if hasattr(array, "__sycl_usm_array_interface__"):
        return _usm_view(array, name, writes)
    try:
        try:
            capsule = array.__dlpack__(stream=None, max_version=(1, 0), copy=False)
        except TypeError:
            capsule = array.__dlpack__(stream=None)
    except BufferError as error:
        raise ArgumentError(f"{name} cannot be shared: {error}") from error

    label = _label(capsule)
    if label == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer(capsule, label))
        if writes and versioned.flags & _READ_ONLY:
            raise ArgumentError(f"{name} is read-only")
        tensor = versioned.tensor
    else:
        tensor = _Tensor.from_address(_pointer(capsule, b"dltensor"))

    shape = tensor.shape[: tensor.dimensions]
    length = math.prod(shape)
    _check_contiguous(name, shape, tensor.strides)
    if tensor.bits % 8 or tensor.lanes != 1:
        raise ArgumentError(f"the elements of {name} are not whole bytes")
    type_name = _TYPES.get(tensor.code, f"code {tensor.code}, bits {{}}").format(tensor.bits)
    device = _DEVICES.get(tensor.device, f"DLPack device {tensor.device}").format(tensor.ordinal)
    address = (tensor.data or 0) + tensor.offset
    return View(address, length, type_name, length * tensor.bits // 8, device, capsule)


def _usm_view(array: Any, name: str, writes: bool) -> View:
    interface = array.__sycl_usm_array_interface__
    start, is_read_only = interface["data"]
    if writes and is_read_only:
        raise ArgumentError(f"{name} is read-only")
    _check_contiguous(name, interface["shape"], interface.get("strides"))
    length, size = math.prod(interface["shape"]), int(interface["typestr"][2:])
    type_name = _TYPES[_KINDS[interface["typestr"][1]]].format(8 * size)
    address = start + interface.get("offset", 0) * size
    device = _DEVICES[_ONE_API].format(array.__dlpack_device__()[1])
    return View(address, length, type_name, length * size, device, array)


def _check_contiguous(name: str, shape: Sequence[int], strides: Any) -> None:
    if math.prod(shape) and strides:
        for axis, extent in enumerate(shape):
            if extent > 1 and strides[axis] != math.prod(shape[axis + 1 :]):
                raise ArgumentError(f"{name} is not contiguous in C order; pass a copy that is")


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32),
        ("ordinal", c_int32),
        ("dimensions", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_READ_ONLY = 1
_ONE_API = 14
# Pinned memory, 3 and 11, is the host's.
_DEVICES = {1: "cpu", 2: "cuda:{}", 3: "cpu", 10: "hip:{}", 11: "cpu", _ONE_API: "sycl:{}"}
# DLPack's codes for NumPy's kinds of element.
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_TYPES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
}
_label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
