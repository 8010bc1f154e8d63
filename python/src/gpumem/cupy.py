"""CuPy's arrays in gpumem's pools: call install once, and leave the rest of the program as it is."""

import gc
import os
import sys
import threading
import warnings
from ctypes import c_void_p
from typing import Any

import cupy

from . import _abi, _cupy_graphs, _errors
from ._cuda import LEGACY_STREAM
from ._exports import registry
from ._library import call, library
from ._limits import limit_of
from ._pools import Device, Pool, on_open, open_device

__all__ = ["OutOfMemoryError", "install", "pool"]

_ALIGNMENT = 512  # that of CuPy's own pool
_PER_THREAD_STREAM = 2
_PER_THREAD_REFUSAL = (
    "gpumem cannot follow CuPy's per-thread default stream; give each thread a cupy.cuda.Stream of its own, and leave "
    "$CUPY_CUDA_PER_THREAD_DEFAULT_STREAM unset"
)

_pools: dict[int, Pool] = {}
_creating = threading.RLock()
_with_streams: set[int] = set()
_limit = 0
_limited: set[int] = set()


class OutOfMemoryError(_errors.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """Both gpumem's error and CuPy's, with gpumem's explanation."""

    def __init__(self, explanation: str) -> None:
        MemoryError.__init__(self, explanation)  # CuPy's would write a text of its own.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


def install(limit: int | str | None = None) -> None:
    """Make CuPy allocate from a pool named "cupy" on each GPU. Call it before the first array is made.

    limit, such as "60GiB", is for each GPU, and covers PyTorch and load too once CuPy or load has used that GPU. None
    leaves a limit that is set alone.
    """
    global _limit
    library()
    size = limit_of(limit)
    if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM") or 0):
        raise _errors.Error(_PER_THREAD_REFUSAL)
    cupy.cuda.set_allocator(_allocate)
    _cupy_graphs.watch_captures(_pool_for_streams)
    if size:
        _limit = size
        _limited.clear()
        for existing in list(_pools.values()):
            _apply_limit(existing._device)


def pool(device: int | str | None = None) -> Pool:
    """The pool of a GPU, by default CuPy's current one, for its stats, trim, set_limit, sleep and wake."""
    if isinstance(device, str):
        device = open_device(device).ordinal
    return _pool_at(cupy.cuda.runtime.getDevice() if device is None else int(device))


def _apply_limit(device: Device) -> None:
    """Once for each GPU, so that a later set_limit holds. To open them all at install would give each a context."""
    if _limit and device.ordinal >= 0 and device.ordinal not in _limited:
        call("device_set_limit", device.handle, _limit)
        _limited.add(device.ordinal)


on_open.append(_apply_limit)


def _pool_at(ordinal: int) -> Pool:
    if ordinal not in _pools:
        with _creating:
            if ordinal not in _pools:
                _pools[ordinal] = Pool("cupy", device=ordinal)
                _warn_of_earlier_arrays(ordinal)
    return _pools[ordinal]


def _warn_of_earlier_arrays(ordinal: int) -> None:
    with cupy.cuda.Device(ordinal):
        held = cupy.get_default_memory_pool().total_bytes()
    if held:
        warnings.warn(
            f"gpumem: CuPy's own pool has {held} bytes on cuda:{ordinal}, which no limit of gpumem's covers; "
            "call gpumem.cupy.install before the first array is made",
            stacklevel=1,
        )


def _pool_for_streams(ordinal: int) -> Pool:
    """The pool of a GPU on which CuPy uses more than the default stream.

    CuPy never says which streams use an array, and counts on its memory serving only the stream that allocated it. The
    library sees to that for streams that are not adopted, and has to be told for the default stream.
    """
    found = _pool_at(ordinal)
    if ordinal not in _with_streams:
        call("stream_adopt", found._device.handle, None, _abi.STREAM_PRIVATE)
        _with_streams.add(ordinal)
    return found


class _Block:
    """Frees its memory as it goes. CuPy's PythonFunctionAllocator would leak that of an array in a reference cycle."""

    __slots__ = ("_address", "_free")

    def __init__(self, address: int) -> None:
        self._address, self._free = address, library().gpumem_free

    def __del__(self) -> None:
        self._free(self._address)


def _allocate(size: int) -> Any:
    if size < 0:
        raise ValueError(f"cannot allocate {size} bytes")
    ordinal = cupy.cuda.runtime.getDevice()
    address = _take_or_collect(ordinal, size) if size else 0
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, _Block(address), ordinal), 0)


def _take_or_collect(ordinal: int, size: int) -> int:
    """Like CuPy's own pool, collect garbage before giving up."""
    try:
        return _take(ordinal, size)
    except _errors.OutOfMemoryError:
        gc.collect()
        registry.sweep()
    try:
        return _take(ordinal, size)
    except _errors.OutOfMemoryError as error:
        raise OutOfMemoryError(str(error)) from None


def _take(ordinal: int, size: int) -> int:
    stream, address = cupy.cuda.get_current_stream(ordinal), c_void_p()
    if stream.ptr == _PER_THREAD_STREAM:
        raise _errors.Error(_PER_THREAD_REFUSAL)
    request = (min(size, sys.maxsize), _ALIGNMENT, stream.ptr, address)  # ctypes would wrap a larger size round
    if stream.ptr <= LEGACY_STREAM:
        call("alloc", _pool_at(ordinal)._handle, *request)
    elif stream.is_capturing():
        source = _pool_for_streams(ordinal)
        call("graph_alloc", _cupy_graphs.graph_pool_of(stream.ptr, source), source._handle, *request)
    else:
        call("alloc", _pool_for_streams(ordinal)._handle, *request)
    return address.value or 0
