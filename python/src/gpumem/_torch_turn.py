"""Turns under a budget that processes share."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator

from . import _abi, _pools
from ._errors import BusyError, Error
from ._library import call
from ._torch_allocator import has_budget, installed
from ._torch_pool import ordinal_of

# A wait comes back to Python this often, which can then raise KeyboardInterrupt.
_SLICE_SECONDS = 0.5


class _Open(threading.local):
    def __init__(self) -> None:
        self.turns: list[int] = []


_open = _Open()


@functools.cache
def _device_handle(ordinal: int) -> int:
    return _pools.open_device(ordinal).handle


@contextlib.contextmanager
def turn(timeout: float | None = None, *, device: object = None) -> Iterator[None]:
    """Keep this process's GPU memory on the GPU for a "with" block, and first wake it if it sleeps.

    Once it has asked for a turn, the process may be put to sleep for another whenever none is open. Work on one of its
    tensors is then a fatal CUDA error, so use them only inside turns. Turns may nest, and overlap between threads.

    It raises TimeoutError after timeout seconds, and gpumem.OutOfMemoryError if the memory can never fit.
    """
    installed()
    if not has_budget():
        raise Error("turns are for a shared budget; give gpumem.torch.install its socket, as budget")
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"the timeout is {timeout!r}; give seconds that are not negative, or None")
    turns, handle = _open.turns, _abi.Handle()
    try:
        call("turn_request", _device_handle(ordinal_of(device)), turns[-1] if turns else 0, handle)
        _wait(handle.value, math.inf if timeout is None else timeout)
        turns.append(handle.value)
        yield
    finally:
        if handle.value in turns:
            turns.remove(handle.value)
        if handle.value:
            call("turn_end", handle)


def _wait(handle: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        seconds = min(deadline - time.monotonic(), _SLICE_SECONDS)
        try:
            return call("turn_wait", handle, max(math.ceil(1000 * seconds), 1))
        except BusyError as waiting:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"after {timeout:g} s: {waiting}") from None
