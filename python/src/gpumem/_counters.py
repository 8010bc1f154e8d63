"""The page of two counters under a channel."""

import ctypes

from . import _libc
from ._cuda import GPU
from ._host import Host
from ._wire import Frame


def reached(counter: int, count: int) -> bool:
    """Compare as the GPU does, so that counters may wrap."""
    return (counter - count) % 2**32 < 2**31


class Counter:
    def __init__(self, address: int, stream_address: int) -> None:
        self._word = ctypes.c_uint32.from_address(address)
        self.stream_address = stream_address

    def load(self) -> int:
        return self._word.value

    def store(self, count: int) -> None:
        self._word.value = count
        _libc.wake(ctypes.addressof(self._word))

    def sleep_while(self, count: int, seconds: float) -> bool:
        """Only the kernel reads the counter, so the page may be unmapped meanwhile."""
        return _libc.sleep_while(ctypes.addressof(self._word), count, seconds)


class Page:
    def __init__(self, device: GPU | Host, fd: int, layout: Frame) -> None:
        self._device, self._size = device, layout["size"]
        offsets = layout.get("signal", 0), layout.get("wait", 0)
        if not all(0 <= offset <= self._size - 4 and offset % 4 == 0 for offset in offsets):
            raise ValueError(f"a page of {self._size} bytes has counters at {offsets}")
        self._address = _libc.map_shared(fd, self._size, writable=True)
        for_streams = device.register(self._address, self._size) if isinstance(device, GPU) else 0
        self.ours, self.theirs = (Counter(self._address + offset, for_streams + offset) for offset in offsets)

    def close(self) -> None:
        """No stream may still use the page."""
        if isinstance(self._device, GPU):
            self._device.retire(self._address)
        else:
            _libc.unmap(self._address, self._size)
