"""The host device: shared memory of the CPU, which has no streams."""

import ctypes

from . import _libc


class Host:
    name = "host"
    dlpack_device = (1, 0)

    def map(self, fd: int, size: int, writable: bool) -> int:
        return _libc.map_shared(fd, size, writable)

    def unmap(self, address: int, size: int) -> None:
        _libc.unmap(address, size)

    def synchronize(self) -> None:
        """The CPU queues no work."""

    def clone(self, source: int, size: int, stream: int | None) -> int:
        address = _libc.map_private(size)
        ctypes.memmove(address, source, size)
        return address

    free = unmap


HOST = Host()
