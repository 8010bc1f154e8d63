"""Named pools for PyTorch."""

import threading
import warnings

import torch

from . import _pools
from ._errors import Error
from ._torch_allocator import installed


class _Entered(threading.local):
    def __init__(self) -> None:
        self.pools: list[Pool] = []  # the innermost last


_entered = _Entered()


class Pool(_pools.Pool):
    """GPU memory with a name, a limit and a sleep of its own. It also counts against its device's limit.

    Inside "with pool:", the thread's new tensors on that device come from it, and so does the memory of graphs that are
    captured there. Outside a capture, backward passes run on threads of their own, and so use the default pool unless
    they are under torch.autograd.set_multithreading_enabled(False).
    """

    def __init__(self, name: str, limit: int | str | None = None, device: object = None) -> None:
        self._allocator = installed()
        super().__init__(name, limit, ordinal_of(device))
        try:
            self._allocator.call("check_shared_state")
        except Error as danger:
            warnings.warn(str(danger), stacklevel=2)

    def __enter__(self) -> "Pool":
        if not self._handle:
            raise ValueError(f"{self!r} is closed")
        self._allocator.call("use_pool", self._device.ordinal, self._handle)
        _entered.pools.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        pools = _entered.pools
        if self not in pools:
            raise Error(f"this thread has not entered {self!r}")
        # Generators and coroutines may leave in another order than they entered.
        del pools[-1 - pools[::-1].index(self)]
        outer = [pool._handle for pool in pools if pool._device == self._device]
        self._allocator.call("use_pool", self._device.ordinal, outer[-1] if outer else 0)

    def close(self) -> None:
        """Give the pool up. It raises BusyError while a tensor or a graph has some of its memory."""
        self._close()


def ordinal_of(device: object) -> int:
    named = torch.device(device) if isinstance(device, str) else device
    if isinstance(named, torch.device) and named.type == "cuda":
        named = named.index
    if named is None:
        return int(torch.cuda.current_device())
    if not isinstance(named, int) or isinstance(named, bool):
        raise ValueError(f'the device is {device!r}; give a GPU, such as "cuda:0"')
    return named
