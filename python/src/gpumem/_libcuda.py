"""The CUDA driver's functions, each at the version whose signature is written here."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from ._errors import Error

_SIGNATURES: dict[str, tuple[int, list[type]]] = {
    "cuGetErrorName": (6000, [c_int, c_void_p]),
    "cuDeviceGetCount": (2000, [c_void_p]),
    "cuDeviceGet": (2000, [c_void_p, c_int]),
    "cuDeviceGetUuid": (11040, [c_void_p, c_int]),
    "cuDevicePrimaryCtxRetain": (7000, [c_void_p, c_int]),
    "cuCtxPushCurrent": (4000, [c_void_p]),
    "cuCtxPopCurrent": (4000, [c_void_p]),
    "cuCtxSynchronize": (2000, []),
    "cuMemImportFromShareableHandle": (10020, [c_void_p, c_void_p, c_int]),
    "cuMemRelease": (10020, [c_uint64]),
    "cuMemAddressReserve": (10020, [c_void_p, c_size_t, c_size_t, c_uint64, c_uint64]),
    "cuMemAddressFree": (10020, [c_uint64, c_size_t]),
    "cuMemMap": (10020, [c_uint64, c_size_t, c_size_t, c_uint64, c_uint64]),
    "cuMemUnmap": (10020, [c_uint64, c_size_t]),
    "cuMemSetAccess": (10020, [c_uint64, c_size_t, c_void_p, c_size_t]),
    "cuMemAllocAsync": (11020, [c_void_p, c_size_t, c_void_p]),
    "cuMemFreeAsync": (11020, [c_uint64, c_void_p]),
    "cuMemcpyAsync": (4000, [c_uint64, c_uint64, c_size_t, c_void_p]),
    "cuMemcpyDtoH": (3020, [c_void_p, c_uint64, c_size_t]),
    "cuMemHostRegister": (6050, [c_void_p, c_size_t, c_uint]),
    "cuMemHostUnregister": (4000, [c_void_p]),
    "cuMemHostGetDevicePointer": (3020, [c_void_p, c_void_p, c_uint]),
    "cuStreamIsCapturing": (10000, [c_void_p, c_void_p]),
    "cuStreamGetCaptureInfo": (11030, [c_void_p] * 6),
    "cuStreamSynchronize": (2000, [c_void_p]),
    "cuStreamWaitValue32": (11070, [c_void_p, c_uint64, c_uint, c_uint]),
    "cuStreamWriteValue32": (11070, [c_void_p, c_uint64, c_uint, c_uint]),
}
_LEGACY_STREAM_VARIANT = 1


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        library.cuGetProcAddress_v2.argtypes = [c_char_p, c_void_p, c_int, c_uint64, c_void_p]
    except (OSError, AttributeError) as error:
        raise Error(f"the owner's memory is on a GPU, which needs an NVIDIA driver for CUDA 12.0+: {error}") from None
    if result := library.cuInit(0):
        raise Error(
            f"the owner's memory is on a GPU, but cuInit gave error {result}; check CUDA_VISIBLE_DEVICES, "
            "and that this process was not forked from one that uses CUDA"
        )
    return library


@functools.cache
def _function(name: str) -> Callable[..., int]:
    version, argument_types = _SIGNATURES[name]
    address = c_void_p()
    _library().cuGetProcAddress_v2(name.encode(), byref(address), version, _LEGACY_STREAM_VARIANT, None)
    if not address.value:
        raise Error(f"the NVIDIA driver lacks {name}; install a newer one")
    return ctypes.CFUNCTYPE(c_int, *argument_types)(address.value)


def call(name: str, *args: object) -> None:
    """Call a function, without the interpreter's lock."""
    if result := _function(name)(*args):
        text = c_char_p()
        _function("cuGetErrorName")(result, byref(text))
        raise Error(f"{name} gave {(text.value or b'an unknown error').decode()} ({result})")
