"""User buffers for PyTorch."""

from collections.abc import Sequence
from ctypes import c_void_p

import torch

from ._library import call
from ._torch_collectives import Collectives
from ._torch_device import TorchDevice
from ._torch_views import Layout

_SHARED_KEY = 1


class UserBuffers(Collectives):
    """A pool of buffers, which all ranks acquire and release in the same order. Group.user_buffers makes it.

    Attributes:
        buffer_size: The most bytes that one acquire can ask for.
    """

    def __init__(
        self, device: TorchDevice, group: int, handle: int, buffer_size: int, share_between_graphs: bool
    ) -> None:
        super().__init__("pool of user buffers", device, group, handle)
        self.buffer_size, self._share_between_graphs = buffer_size, share_between_graphs

    def acquire(self, shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Take a buffer, which is not cleared. If none is free the pool grows, which it cannot inside a capture."""
        pool, layout, stream, address = self._open(), Layout(shape, dtype), self._device.stream(), c_void_p()
        call("userbuf_acquire", pool, layout.size, stream, self._capture_key(stream), address)
        return self._views.tensor(address.value or 0, self.buffer_size, layout)

    def _capture_key(self, stream: int) -> int:
        if self._share_between_graphs:
            return _SHARED_KEY
        capture = self._device.capture_on(stream)
        return 0 if capture is None else capture + 1

    def release(self, tensor: torch.Tensor) -> None:
        """Give back the buffer of a tensor, or of any view of it. Its next user follows the work queued so far.

        Dropping a tensor releases nothing, since ranks do not collect their garbage in the same order.
        """
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the tensor is a {type(tensor).__name__}; give one from acquire")
        call("userbuf_release", self._open(), tensor.untyped_storage().data_ptr(), self._device.stream())
