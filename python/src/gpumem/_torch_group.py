"""The ranks of a job, for PyTorch."""

import math
from numbers import Real

import torch

from . import _abi
from ._background import abandonably, beside
from ._handles import INTERRUPTED, JointHandle, fail_group
from ._library import c_number, call, sized
from ._limits import size_of
from ._pools import device_name, device_of
from ._torch_collectives import Collectives
from ._torch_device import TorchDevice
from ._torch_multicast import MulticastMemory
from ._torch_userbuf import UserBuffers


class Group(JointHandle):
    """The processes of a job, from join. They make its collective calls in the same order.

    A process that ends with status 0 closes its group. Any other end, such as an uncaught exception, fails it.

    Attributes:
        rank: This process's number.
        size: How many ranks there are.
        local_rank: Its number among the ranks of its node.
        device: Where its tensors are.
    """

    def __init__(self, handle: int) -> None:
        info = sized(_abi.GroupInfo)
        call("group_describe", handle, info)
        self._handle = self._group = handle
        self._device = TorchDevice(device_of(info.device))
        self._memories: list[Collectives] = []
        self.rank: int = info.rank
        self.size: int = info.size
        self.local_rank: int = info.local_rank
        self.device: torch.device = self._device.device

    def __repr__(self) -> str:
        return f"<gpumem group: rank {self.rank} of {self.size} on {self.device}>"

    def multicast(self, size: int | str) -> MulticastMemory:
        """Give every rank a zeroed block of a size such as "16MiB". It is collective."""
        config = sized(_abi.MulticastConfig)
        config.size = size_of("the size", size)
        handle = self._allocate("multicast_create", config)
        memory = MulticastMemory(self._device, self._group, handle, config.size, self.rank)
        self._memories.append(memory)
        return memory

    def user_buffers(
        self,
        buffer_size: int | str,
        *,
        min_slots: int | None = None,
        max_slots: int | None = None,
        share_between_graphs: bool = False,
    ) -> UserBuffers:
        """Make a pool of buffers of a size such as "16MiB", with min_slots of them at once. It is collective.

        A slot that is acquired inside a capture serves only that graph from then on. With share_between_graphs it
        serves all graphs, and a replay of one may overwrite what another has left in the buffers that it acquired.
        """
        config = sized(_abi.UserbufConfig)
        config.buffer_size = size_of("the buffer size", buffer_size)
        config.min_slots = 0 if min_slots is None else c_number("min_slots", min_slots)
        config.max_slots = 0 if max_slots is None else c_number("max_slots", max_slots)
        handle = self._allocate("userbuf_create", config)
        pool = UserBuffers(self._device, self._group, handle, config.buffer_size, bool(share_between_graphs))
        self._memories.append(pool)
        return pool

    def _allocate(self, function: str, config: object) -> int:
        group, handle = self._open(), _abi.Handle()
        self._device.refuse_capture("make multicast memory or user buffers")
        _await_ranks(function, group, config, handle)
        self._memories = [memory for memory in self._memories if memory._handle]
        return handle.value

    def barrier(self) -> None:
        """Wait for all ranks, but not for their streams."""
        _await_ranks("group_barrier", self._open())

    def check(self) -> None:
        """Raise GroupFailedError, with the rank at fault and the cause, if the group has failed. It does not wait."""
        call("group_check", self._open())

    def fail(self, reason: object = "") -> None:
        """Fail the group on every rank, which ends all their waits."""
        fail_group(self._open(), reason)

    def close(self) -> None:
        """Close the group's memory and pools, by their own rules, and then the group. It is collective."""
        if not self._handle:
            return
        for memory in self._memories:
            if memory._handle:
                memory._check_unused()
        self._close_with("group_close")

    def _forget(self) -> None:
        super()._forget()
        for memory in self._memories:
            memory._forget()


def join(
    device: object = None,
    *,
    timeout: float | None = None,
    heartbeat_timeout: float | None = None,
    device_fault: bool = True,
) -> Group:
    """Wait for all the ranks that torchrun or another launcher started. With no launcher the group has one rank.

    By default the device is $GPUMEM_DEVICE. Without that, or given "cuda", the ranks of a node take its GPUs in turn.
    It becomes PyTorch's current device. timeout is the seconds for this and each collective call, by default 600. A
    rank that is stopped or unreachable counts as dead after heartbeat_timeout, by default 30.

    Once the group has failed, collectives on a GPU end in a fatal CUDA error. With device_fault=False they end quietly
    with wrong data, so call Group.check after waiting for each result.
    """
    config, handle = sized(_abi.GroupConfig), _abi.Handle()
    config.device, config.flags = device_name(device), 0 if device_fault else _abi.GROUP_NO_DEVICE_FAULT
    config.timeout_ms = _milliseconds("timeout", timeout)
    config.heartbeat_timeout_ms = _milliseconds("heartbeat_timeout", heartbeat_timeout)
    abandonably(
        lambda: call("group_join", config, handle), lambda: fail_group(handle.value, "its join was interrupted")
    )
    try:
        return Group(handle.value)
    except BaseException as error:
        fail_group(handle.value, error)
        raise


def _await_ranks(function: str, group: int, *arguments: object) -> None:
    """Make a collective call. Only the group's failure ends one, so Ctrl-C fails it."""
    with beside(lambda: call(function, group, *arguments), lambda _: fail_group(group, INTERRUPTED)):
        pass


def _milliseconds(what: str, seconds: object) -> int:
    if seconds is None:
        return 0
    if not isinstance(seconds, Real):
        raise TypeError(f"{what} is {seconds!r}; give a number of seconds")
    if not 0 < float(seconds) * 1000 <= (1 << 32) - 1:
        raise ValueError(f"{what} is {seconds}; it must be over 0 seconds and under 49 days")
    return math.ceil(float(seconds) * 1000)
