"""Memory from the C library. Unlike the mmap module's, it holds no descriptor and outlasts the interpreter."""

import ctypes
import errno
import mmap
import os
import platform
from ctypes import c_int, c_long, c_size_t, c_void_p

from ._errors import Error

if platform.system() != "Linux":
    raise ImportError(f"gpumem needs Linux, and this is {platform.system()}")

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes, libc.mmap.restype = [c_void_p, c_size_t, c_int, c_int, c_int, c_long], c_void_p
libc.munmap.argtypes = [c_void_p, c_size_t]
libc.strdup.restype = c_void_p

_MAP_FAILED = c_void_p(-1).value
_SYS_FUTEX = {"x86_64": 202, "aarch64": 98}.get(platform.machine())
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1


def map_private(size: int) -> int:
    return _map(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def map_shared(fd: int, size: int, writable: bool) -> int:
    if (actual := os.fstat(fd).st_size) < size:  # touching the rest would kill the process
        raise Error(f"the owner offers {size} bytes in a file of {actual}")
    return _map(size, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0), mmap.MAP_SHARED, fd)


def _map(size: int, protection: int, flags: int, fd: int) -> int:
    address: int = libc.mmap(None, size, protection, flags, fd, 0)
    if address == _MAP_FAILED:
        raise Error(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return address


def unmap(address: int, size: int) -> None:
    libc.munmap(address, size)


def wake(address: int) -> None:
    """Hurry up a process that waits on the CPU for a word to change. It would notice anyway."""
    if _SYS_FUTEX:
        libc.syscall(c_long(_SYS_FUTEX), c_void_p(address), c_long(_FUTEX_WAKE), c_long(2**31 - 1))


def sleep_while(address: int, value: int, seconds: float) -> bool:
    """Sleep for less than a second, or until woken. False means no sleep, as when the word does not hold the value."""
    if not _SYS_FUTEX:
        return False
    timeout = (c_long * 2)(0, int(seconds * 1e9))
    result = libc.syscall(c_long(_SYS_FUTEX), c_void_p(address), c_long(_FUTEX_WAIT), c_long(value), timeout)
    return result == 0 or ctypes.get_errno() == errno.ETIMEDOUT
