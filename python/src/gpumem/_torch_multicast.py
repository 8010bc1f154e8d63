"""Multicast memory for PyTorch."""

from collections.abc import Sequence
from ctypes import c_void_p

import torch

from . import _abi
from ._library import c_number, call
from ._torch_collectives import RANK_BITS, Collectives
from ._torch_device import TorchDevice
from ._torch_views import Layout


class MulticastMemory(Collectives):
    """A block for each rank, which all the others reach. Group.multicast makes it.

    Attributes:
        size: The bytes of each block.
    """

    def __init__(self, device: TorchDevice, group: int, handle: int, size: int, rank: int) -> None:
        super().__init__("multicast memory", device, group, handle)
        self.size, self._rank = size, rank

    def tensor(
        self, shape: int | Sequence[int], dtype: torch.dtype, offset: int = 0, *, rank: int | None = None
    ) -> torch.Tensor:
        """A tensor that starts offset elements into a rank's block, by default this one's. It is on this rank's device.

        Order work on another rank's block with that rank's own by a signal or a barrier.
        """
        owner = self._rank if rank is None else c_number("the rank", rank, RANK_BITS)
        return self._tensor(owner, Layout(shape, dtype), offset)

    def multicast_tensor(self, shape: int | Sequence[int], dtype: torch.dtype, offset: int = 0) -> torch.Tensor:
        """A tensor at the multicast address, for kernels with multimem instructions. It needs an NVSwitch."""
        return self._tensor(_abi.ALL_RANKS, Layout(shape, dtype), offset)

    def _tensor(self, rank: int, layout: Layout, offset: int) -> torch.Tensor:
        offset, address = c_number("the offset", offset), c_void_p()
        skipped = c_number("the offset in bytes", offset * layout.dtype.itemsize)
        call("multicast_address", self._open(), rank, skipped, layout.size, address)
        return self._views.tensor((address.value or 0) - skipped, self.size, layout, offset)

    def signal(self, to: int) -> None:
        """Let a rank's matching wait pass, once the current stream's earlier work has finished."""
        self._queue("multicast_signal", c_number("the rank", to, RANK_BITS))

    def wait(self, sender: int) -> None:
        """Make the current stream wait. The nth wait passes at that rank's nth signal, and sees its earlier writes."""
        self._queue("multicast_wait", c_number("the rank", sender, RANK_BITS))

    def barrier(self) -> None:
        """Make the current stream wait until every rank's has come this far."""
        self._queue("multicast_barrier")
