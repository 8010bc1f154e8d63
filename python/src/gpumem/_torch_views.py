"""PyTorch's tensors on memory that the library owns."""

import gc
import math
import weakref
from collections.abc import Sequence

import torch

from ._dtypes import DTYPES
from ._exports import Description, registry
from ._host import HOST
from ._library import c_number

_DLPACK_CUDA = 2


class Layout:
    """A shape and a type that have been checked."""

    def __init__(self, shape: int | Sequence[int], dtype: torch.dtype) -> None:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"the dtype is {dtype!r}; give a torch.dtype, such as torch.bfloat16")
        if str(dtype).startswith(("torch.qint", "torch.quint")):
            raise ValueError(f"a tensor of {dtype} needs a quantizer; use the integer type of its size")
        dims = shape if isinstance(shape, Sequence) else (shape,)
        self.shape, self.dtype = tuple(c_number("a dimension", dim) for dim in dims), dtype
        if math.prod(filter(None, self.shape)) * dtype.itemsize >= 1 << 63:
            raise ValueError(f"the shape {self.shape} is too large for any tensor")
        self.size: int = math.prod(self.shape) * dtype.itemsize


class _Export:
    """Lives as long as the storage that it was exported with."""


class Views:
    """The tensors on one multicast memory or pool. Those on the same block or slot share a storage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._storages: dict[int, torch.UntypedStorage] = {}  # by address
        self._exports = weakref.WeakSet[_Export]()

    def tensor(self, start: int, size: int, layout: Layout, offset: int = 0) -> torch.Tensor:
        """A tensor that begins offset elements into size bytes. It queues no work, so a capture may be under way."""
        storage = self._storages.get(start)
        if storage is None:
            storage = self._storages[start] = self._export(start, size)
        # A view of one base would share its version counter and its inference mode with all the others.
        return torch.empty(0, dtype=layout.dtype, device=self._device).set_(storage, offset, layout.shape)

    def _export(self, start: int, size: int) -> torch.UntypedStorage:
        # DLPack names the device. Left to ask CUDA, PyTorch would put a peer's block on the peer's GPU.
        place = (_DLPACK_CUDA, self._device.index) if self._device.type == "cuda" else HOST.dlpack_device
        byte, export = DTYPES["uint8"], _Export()
        self._exports.add(export)
        capsule = registry.capsule(Description(start, place, byte.code, byte.bits, (size,), 0), False, export)
        return torch.from_dlpack(capsule).untyped_storage()

    def in_use(self) -> bool:
        """Report whether any tensor is left."""
        self._storages.clear()
        registry.sweep()
        if self._exports:
            gc.collect()
            registry.sweep()
        return bool(self._exports)
