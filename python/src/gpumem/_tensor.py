"""A tensor, attached or loaded, as array libraries want it."""

from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol

from . import _libc
from ._cuda import GPU, LEGACY_STREAM
from ._dtypes import DTYPES
from ._exports import IS_COPY, MAX_RANK, READ_ONLY, Description, registry
from ._host import HOST, Host
from ._memory import Region
from ._reaper import Reaper

_NO_SYNC = -1


class Keeper(Protocol):
    """Keeps a tensor's memory valid for as long as it lives: an owner's lease, or a loaded block."""

    device: GPU | Host
    reaper: Reaper
    exposed: bool  # whether any work can have been queued on the memory


@dataclass(frozen=True, eq=False)
class Tensor:
    """Dense, row-major memory. Give it to torch.from_dlpack, numpy.from_dlpack or cupy.from_dlpack.

    The memory stays mapped while this object, or any array made from it, lives.

    Attributes:
        name: Its name in the model, or what the owner published it as.
        dtype: The element type, such as "float32" or "bfloat16".
        shape: The size of each dimension.
        nbytes: Its length in bytes.
        writable: Whether writing is allowed. If not, a write through PyTorch or CuPy faults.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    writable: bool
    _address: int = field(repr=False)
    _lease: Keeper = field(repr=False)

    @property
    def device(self) -> str:
        """Either "cuda:N", as this process numbers its GPUs, or "host"."""
        return self._lease.device.name

    def as_bytes(self) -> "Tensor":
        """The same memory as uint8 of rank 1, for a library that lacks the element type."""
        return replace(self, dtype="uint8", shape=(self.nbytes,))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a gpumem.Tensor cannot be pickled or copied; load or attach in the other process instead")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._lease.device.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export as the array API standard says.

        A tensor is complete once it has been loaded or published, so the stream has to wait only for a copy.
        """
        element = DTYPES.get(self.dtype)
        if element is None or len(self.shape) > MAX_RANK:
            raise BufferError(f"cannot describe {self!r}; use as_bytes(), or upgrade this package")
        here = self.__dlpack_device__()
        target = here if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if target != here and (target != HOST.dlpack_device or copy is False):
            raise BufferError(f"{self.name!r} is on {self.device}, and can leave it only by a copy to the CPU")
        queue = _check_stream(stream, on_gpu=here != HOST.dlpack_device)

        self._lease.exposed = True
        address, flags = self._address, 0 if self.writable else READ_ONLY
        keep: object = self._lease
        if copy or target != here:
            keep = region = self._copy(queue, to_cpu=target != here)
            address, flags = region.address if region else 0, IS_COPY
        what = Description(address, target, element.code, element.bits, self.shape, flags)
        capsule = registry.capsule(what, max_version is not None and max_version[0] >= 1, keep)
        self._lease.reaper.watch_exports()
        return capsule

    def _copy(self, stream: int | None, to_cpu: bool) -> Region | None:
        device, size = self._lease.device, self.nbytes
        if size == 0:
            return None
        if to_cpu and isinstance(device, GPU):
            region = Region(_libc.map_private(size), size, HOST.free)
            device.download(region.address, self._address, size)
            return region
        return Region(device.clone(self._address, size, stream), size, device.free, after=device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**self._interface(on_gpu=True), "stream": None}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface(on_gpu=False)

    def _interface(self, on_gpu: bool) -> dict[str, Any]:
        element = DTYPES.get(self.dtype)
        if on_gpu != isinstance(self._lease.device, GPU):
            raise AttributeError(f"{self.name!r} is on {self.device}, so it lacks this interface; use from_dlpack")
        if element is None or element.typestr is None:
            raise AttributeError(f"the array interface has no name for {self.dtype!r}; use from_dlpack or as_bytes()")
        self._lease.exposed = True
        data = (self._address, not self.writable)
        return {"version": 3, "shape": self.shape, "typestr": element.typestr, "data": data, "strides": None}


def _check_stream(stream: int | None, on_gpu: bool) -> int | None:
    """Return the stream on which to queue a copy, or None to finish it at once."""
    if stream == _NO_SYNC:
        return None
    if stream is None:
        return LEGACY_STREAM if on_gpu else None
    if not on_gpu:
        raise ValueError(f"stream is {stream!r}, but the host device has no streams; pass None")
    if not isinstance(stream, int) or stream <= 0:
        raise ValueError(f"stream is {stream!r}; pass a CUstream, 1 or 2 for a default stream, -1 or None")
    return stream
