"""The library's devices and pools."""

import ctypes
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields

from . import _abi
from ._library import c_text, call, sized
from ._limits import limit_of


@dataclass(frozen=True)
class Device:
    """An open device. Its ordinal is -1 if it is the host device."""

    handle: int
    name: str
    ordinal: int


# Called whenever a device is opened, for settings that were given before the library was loaded.
on_open: list[Callable[[Device], None]] = []


def device_name(device: object) -> bytes:
    """The library's name for "cuda:N", N, "host", "cpu", "cpu:N", a torch.device or, given None, the default."""
    name = "" if device is None else f"cuda:{device}" if isinstance(device, int) else str(device)
    return c_text("the device", "host" if re.fullmatch(r"cpu(:[0-9]+)?", name) else name)


def open_device(device: object = None) -> Device:
    name, handle, torch = device_name(device), _abi.Handle(), sys.modules.get("torch")
    # To PyTorch, "cuda" is the current GPU, and a rank that has chosen its own must not land on the first.
    if name == b"cuda" and torch and torch.cuda.is_initialized():
        name = device_name(torch.cuda.current_device())
    call("device_open", name, handle)
    return device_of(handle.value)


def device_of(handle: int) -> Device:
    """Describe a device that the library has opened, and prepare it."""
    info = sized(_abi.DeviceInfo)
    call("device_describe", handle, info)
    opened = Device(handle, info.name.decode(), info.ordinal)
    for prepare in on_open:
        prepare(opened)
    return opened


def set_limit(limit: int | str | None, device: object = None) -> None:
    """Limit the memory that PyTorch, CuPy and load reserve on a GPU between them, as in "60GiB"; None is no limit.

    Lowering a limit takes nothing from live tensors. A load to the host device takes ordinary memory, which has none.
    """
    call("device_set_limit", open_device(device).handle, limit_of(limit))


def serve_page(address: str = "127.0.0.1:0", device: object = None) -> str:
    """Serve a page of the device's memory until the process ends, and return its URL. The page asks for no password."""
    url = ctypes.c_char_p()
    call("device_serve_page", open_device(device).handle, c_text("the address", address), url)
    return (url.value or b"").decode()


@dataclass(frozen=True)
class PoolStats:
    """A pool's bytes. in_use, graphs, pending, rounding and idle add up to reserved. A limit of 0 is none."""

    limit: int
    reserved: int
    peak_reserved: int
    in_use: int
    graphs: int
    pending: int
    rounding: int
    idle: int
    failures: int
    asleep: bool
    unchanged: bool


class Pool:
    """GPU memory with a name, a limit and a sleep of its own. It also counts against its device's limit."""

    def __init__(self, name: str, limit: int | str | None = None, device: object = None) -> None:
        self.name, self._device = name, open_device(device)
        config, handle = sized(_abi.PoolConfig), _abi.Handle()
        config.name, config.limit = c_text("the name", name), limit_of(limit)
        config.kind = self._kind()
        call("pool_create", self._device.handle, config, handle)
        self._handle = handle.value

    def _kind(self) -> int:
        return _abi.KIND_GPU

    def __repr__(self) -> str:
        return f"<gpumem pool {self.name!r} on {self._device.name}>"

    def set_limit(self, limit: int | str | None) -> None:
        """Change the limit. Lowering it takes nothing from live tensors."""
        call("pool_set_limit", self._handle, limit_of(limit))

    def stats(self) -> PoolStats:
        """Read the counters, without waiting for the device."""
        stats = sized(_abi.PoolStats)
        call("pool_get_stats", self._handle, stats)
        values = {field.name: getattr(stats, field.name) for field in fields(PoolStats)}
        return PoolStats(**{**values, "asleep": bool(stats.asleep), "unchanged": bool(stats.unchanged)})

    def trim(self) -> None:
        """Wait for the device, and give the pool's idle memory back."""
        call("pool_trim", self._handle, 0)

    def sleep(self, *, discard: bool = False, keep_copy: bool = False) -> None:
        """Wait for the device, move the contents to pinned memory and give all the pool's GPU memory back.

        Until wake, work on one of its tensors is a fatal CUDA error. discard drops the contents instead. keep_copy
        keeps the pinned memory after the wake, for a quicker next sleep.
        """
        flags = _abi.SLEEP_DISCARD * bool(discard) | _abi.SLEEP_KEEP_COPY * bool(keep_copy)
        call("pool_sleep", self._handle, flags)

    def wake(self) -> None:
        """Restore every tensor at its old address, so that graphs still replay. If they do not fit, it stays asleep."""
        call("pool_wake", self._handle)

    def set_unchanged(self, unchanged: bool = True) -> None:
        """Promise that nothing writes to the pool's tensors from now on, so that only its next sleep copies them out.

        A write that breaks the promise is lost at a later sleep. A new tensor in the pool ends the promise, and a freed
        one does not. After writing, promise again.
        """
        call("pool_set_unchanged", self._handle, bool(unchanged))

    def _close(self) -> None:
        if self._handle:
            call("pool_close", self._handle)
            self._handle = 0
