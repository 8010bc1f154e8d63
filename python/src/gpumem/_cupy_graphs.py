"""Memory for the graphs that CuPy captures.

Each capture has a graph pool, so that what it frees never serves an ordinary array or another graph. CuPy has no hook
for captures, so its streams' begin_capture and end_capture are wrapped: the library must hear of a capture before it
begins, or a wait for the device could break it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import cupy

from . import _abi
from ._cuda import gpu_at
from ._library import call, library
from ._pools import Pool


class _GraphPool:
    """Gives its memory back as it goes."""

    def __init__(self, source: Pool) -> None:
        self._close, self.handle = library().gpumem_graph_pool_close, _abi.Handle()
        call("graph_pool_create", source._device.handle, self.handle)

    def __del__(self) -> None:
        self._close(self.handle)


# By CUDA's number for the capture. One stays here for good unless it can be left with its graph, as when the capture
# was another library's.
_graph_pools: dict[int, _GraphPool] = {}
# By the stream on which a capture began: its number, and the function that tells the library of its end.
_under_way: dict[int, tuple[int, Callable[[], object]]] = {}
_watching = False


def graph_pool_of(stream: int, source: Pool) -> int:
    """The handle of the graph pool for a capturing stream, which may be a fork of the one that began the capture."""
    capture = gpu_at(source._device.ordinal).capture_of(stream)
    found = _graph_pools.get(capture) or _graph_pools.setdefault(capture, _GraphPool(source))
    return found.handle.value


def watch_captures(pool_at: Callable[[int], Pool]) -> None:
    global _watching
    if not _watching:
        _watching = True
        for kind in (cupy.cuda.Stream, getattr(cupy.cuda, "ExternalStream", None)):  # CuPy 14 deprecates the second.
            if kind:
                kind.begin_capture = _wrap_begin(kind.begin_capture, pool_at)
                kind.end_capture = _wrap_end(kind.end_capture)


def _wrap_begin(begin: Callable[..., None], pool_at: Callable[[int], Pool]) -> Callable[..., None]:
    @functools.wraps(begin)
    def begin_capture(stream: Any, *arguments: Any, **options: Any) -> None:
        source = pool_at(cupy.cuda.runtime.getDevice() if stream.device_id < 0 else stream.device_id)
        gpu, graph_pool = gpu_at(source._device.ordinal), _GraphPool(source)
        call("graph_pool_begin", graph_pool.handle)
        # A program that fails during a capture may drop the stream without ending it.
        tell_end = weakref.finalize(stream, library().gpumem_graph_pool_end, graph_pool.handle)
        try:
            begin(stream, *arguments, **options)
            capture = gpu.capture_of(stream.ptr)
        except BaseException:
            tell_end()
            raise
        _graph_pools[capture], _under_way[stream.ptr] = graph_pool, (capture, tell_end)

    return begin_capture


def _wrap_end(end: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(end)
    def end_capture(stream: Any) -> Any:
        if stream.ptr not in _under_way:
            return end(stream)
        capture, tell_end = _under_way.pop(stream.ptr)
        try:
            graph = end(stream)
        except Exception:
            tell_end()
            del _graph_pools[capture]
            raise
        tell_end()
        # A graph takes no attributes and no weak references, but it keeps this list alive for its host functions.
        kept = getattr(graph, "host_funcargs", None)
        if isinstance(kept, list):
            kept.append(_graph_pools.pop(capture))
        return graph

    return end_capture
