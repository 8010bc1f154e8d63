"""The little of CuPy that gpumem.cupy and test_cupy_pool.py use, over the stand-in driver. It runs no kernel."""

import ctypes
import os
import threading
import types
from contextlib import nullcontext
from ctypes import byref, c_int, c_void_p

from rig import driver

_stand_in = ctypes.CDLL(os.environ["GPUMEM_TEST_STANDIN"])
_context = c_void_p()
assert _stand_in.cuInit(0) == driver("cuDevicePrimaryCtxRetain", 7000, byref(_context), 0) == 0


def _call(name, *arguments):
    driver("cuCtxPushCurrent", 4000, _context)
    result = driver(name, *arguments)
    driver("cuCtxPopCurrent", 4000, byref(c_void_p()))
    if result:
        raise RuntimeError(f"{name} gave {result}")


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes")


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def memset_async(self, value, size):
        _call("cuMemsetD8Async", 3020, self.ptr, value, size, _state.stream.ptr)

    def copy_from_device_async(self, source, size):
        _call("cuMemcpyAsync", 4000, self.ptr, source.ptr, size, _state.stream.ptr)

    def copy_to_host(self, address, size):
        _call("cuMemcpyDtoH", 3020, address, self.ptr, size)


class Graph:
    __slots__ = ("_executable", "host_funcargs")

    def __init__(self, graph):
        self._executable, self.host_funcargs = c_void_p(), []
        _call("cuGraphInstantiateWithFlags", 11040, byref(self._executable), graph, 0)

    def launch(self, stream):
        _call("cuGraphLaunch", 10000, self._executable, stream.ptr)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        handle, self.device_id = c_void_p(2 if ptds else 0), -1 if null or ptds else 0
        if self.device_id == 0:
            _call("cuStreamCreateWithPriority", 5050, byref(handle), 1, 0)
            if not non_blocking:
                _stand_in.standin_make_blocking(handle)
        self.ptr = handle.value or 0

    def __del__(self):
        if self.device_id == 0:
            _call("cuStreamDestroy", 4000, self.ptr)

    def __enter__(self):
        self._outer, _state.stream = _state.stream, self
        return self

    def __exit__(self, *exception):
        _state.stream = self._outer

    def synchronize(self):
        _call("cuStreamSynchronize", 2000, self.ptr)

    def record(self):
        event = c_void_p()
        _call("cuEventCreate", 2000, byref(event), 2)
        _call("cuEventRecord", 2000, event, self.ptr)
        return event

    def wait_event(self, event):
        _call("cuStreamWaitEvent", 3020, self.ptr, event, 0)

    def is_capturing(self):
        status = c_int()
        _call("cuStreamIsCapturing", 10000, self.ptr, byref(status))
        if status.value == 2:
            raise RuntimeError("the capture has been invalidated")
        return status.value == 1

    def begin_capture(self, mode=None):
        if self.ptr <= 1:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        _begin_capture(self.ptr, 2 if mode is None else mode)

    def end_capture(self):
        return Graph(_end_capture(self.ptr))


def _begin_capture(stream, mode):
    _call("cuStreamBeginCapture", 10010, stream, mode)


def _end_capture(stream):
    graph = c_void_p()
    _call("cuStreamEndCapture", 10000, stream, byref(graph))
    return graph


class _State(threading.local):
    stream = Stream(null=True)


Stream.null, Stream.ptds, _state = _State.stream, Stream(ptds=True), _State()

cuda = types.SimpleNamespace(
    Device=nullcontext,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    get_current_stream=lambda device_id=-1: _state.stream,
    memory=types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=types.SimpleNamespace(
        getDevice=lambda: 0, streamBeginCapture=_begin_capture, streamEndCapture=_end_capture
    ),
    set_allocator=lambda allocator: setattr(cuda, "alloc", allocator),
)


def get_default_memory_pool():
    return types.SimpleNamespace(total_bytes=lambda: 0)
