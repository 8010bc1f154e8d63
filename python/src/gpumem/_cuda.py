"""A GPU, through the primary context that PyTorch and CuPy use too."""

import contextlib
import ctypes
import functools
import threading
import uuid
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64, c_void_p

from . import _libc
from ._errors import Error
from ._libcuda import call

LEGACY_STREAM = 1

_POSIX_DESCRIPTOR = 1
_LOCATION_DEVICE = 1
_READ, _READ_WRITE = 1, 3
_PORTABLE_AND_MAPPED = 3


class GPU:
    def __init__(self, ordinal: int, handle: int) -> None:
        self.name = f"cuda:{ordinal}"
        self.dlpack_device = (2, ordinal)
        self._ordinal = ordinal
        # Never released: consumers may use their tensors until the very end of the process.
        self._context = c_void_p()
        call("cuDevicePrimaryCtxRetain", byref(self._context), handle)
        self._pages_lock = threading.Lock()
        self._pages: dict[int, int] = {}  # sizes by address
        self._retired: list[int] = []

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent", byref(c_void_p()))

    def map(self, fd: int, size: int, writable: bool) -> int:
        page, address = c_uint64(), c_uint64()
        access = (c_int * 3)(_LOCATION_DEVICE, self._ordinal, _READ_WRITE if writable else _READ)
        with self._current(), contextlib.ExitStack() as always, contextlib.ExitStack() as undo:
            call("cuMemImportFromShareableHandle", byref(page), fd, _POSIX_DESCRIPTOR)
            always.callback(call, "cuMemRelease", page)  # the mapping keeps the memory
            call("cuMemAddressReserve", byref(address), size, 0, 0, 0)
            undo.callback(call, "cuMemAddressFree", address, size)
            call("cuMemMap", address, size, 0, page, 0)
            undo.callback(call, "cuMemUnmap", address, size)
            call("cuMemSetAccess", address, size, access, 1)
            undo.pop_all()
        return address.value

    def unmap(self, address: int, size: int) -> None:
        with self._current():
            call("cuMemUnmap", address, size)
            call("cuMemAddressFree", address, size)

    def synchronize(self) -> None:
        """Wait for every stream, because nothing says which ones a consumer has used."""
        with self._current():
            call("cuCtxSynchronize")

    def clone(self, source: int, size: int, stream: int | None) -> int:
        """Copy to new memory in the order of a stream, or given None, at once."""
        address, queue = c_uint64(), LEGACY_STREAM if stream is None else stream
        with self._current(), contextlib.ExitStack() as undo:
            if _capturing(queue):  # the memory would be the graph's, and exist only after a launch
                raise Error("a stream that is capturing a graph cannot make a copy; make it before the capture")
            call("cuMemAllocAsync", byref(address), size, queue)
            undo.callback(call, "cuMemFreeAsync", address, queue)
            call("cuMemcpyAsync", address, source, size, queue)
            if stream is None:
                call("cuStreamSynchronize", queue)
            undo.pop_all()
        return address.value

    def free(self, address: int, size: int) -> None:
        with self._current():
            call("cuMemFreeAsync", address, LEGACY_STREAM)

    def download(self, destination: int, source: int, size: int) -> None:
        with self._current():
            call("cuMemcpyDtoH", destination, source, size)

    def register(self, page: int, size: int) -> int:
        """Take charge of a host mapping until it is retired, and return the address that streams know it by."""
        address = c_uint64()
        with self._pages_lock, self._current(), contextlib.ExitStack() as undo:
            undo.callback(_libc.unmap, page, size)
            call("cuMemHostRegister", page, size, _PORTABLE_AND_MAPPED)
            undo.callback(call, "cuMemHostUnregister", page)
            call("cuMemHostGetDevicePointer", byref(address), page, 0)
            undo.pop_all()
            self._pages[page] = size
        return address.value

    def retire(self, page: int) -> None:
        """Unregistering waits for all streams, so it is put off while one could be waiting on another page."""
        with self._pages_lock, self._current():
            self._retired.append(page)
            if len(self._retired) == len(self._pages):
                while self._retired:
                    size = self._pages.pop(page := self._retired.pop())
                    call("cuMemHostUnregister", page)
                    _libc.unmap(page, size)

    def capture_of(self, stream: int) -> int:
        """The number of a capturing stream's capture, which no other in the process has."""
        capture = c_uint64()
        with self._current():
            call("cuStreamGetCaptureInfo", stream, byref(c_int()), byref(capture), None, None, None)
        return capture.value

    def is_capturing(self, stream: int) -> bool:
        with self._current():
            return _capturing(stream)

    def queue_wait(self, stream: int, address: int, count: int) -> None:
        self._queue("cuStreamWaitValue32", stream, address, count)

    def queue_store(self, stream: int, address: int, count: int) -> None:
        self._queue("cuStreamWriteValue32", stream, address, count)

    def _queue(self, function: str, stream: int, address: int, count: int) -> None:
        with self._current():
            if _capturing(stream):
                raise Error("a graph cannot wait or signal, since each replay would need a new count; do it outside")
            call(function, stream, address, count, 0)


def _capturing(stream: int) -> bool:
    status = c_int()
    call("cuStreamIsCapturing", stream, byref(status))
    return status.value != 0


@functools.cache
def gpu_at(ordinal: int) -> GPU:
    handle = c_int()
    call("cuDeviceGet", byref(handle), ordinal)
    return GPU(ordinal, handle.value)


@functools.cache
def find_gpu(wanted: str) -> GPU:
    count, handle, raw = c_int(), c_int(), ctypes.create_string_buffer(16)
    call("cuDeviceGetCount", byref(count))
    seen = []
    for ordinal in range(count.value):
        call("cuDeviceGet", byref(handle), ordinal)
        call("cuDeviceGetUuid", raw, handle)
        seen.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
        if seen[-1] == wanted:
            return gpu_at(ordinal)
    raise Error(f"the owner's memory is on {wanted!r}, and this process sees only {seen}; check CUDA_VISIBLE_DEVICES")
