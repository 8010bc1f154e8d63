"""Loading a model into memory of its own."""

import os
from collections.abc import Iterable, Mapping
from ctypes import c_void_p
from pathlib import Path

from . import _abi
from ._cuda import GPU, gpu_at
from ._exports import registry
from ._host import HOST, Host
from ._library import call, library
from ._model import Entry, Model, Read, numbers_of
from ._pools import Pool
from ._reaper import Chore, get_reaper
from ._tensor import Tensor


class Weights(dict[str, Tensor]):
    """The tensors of one load, by name. Each gives its memory back once nothing refers to it.

    Attributes:
        device: "host" or "cuda:N".
        metadata: The strings of the model's header.
        reads: How each file was read, and why.
    """

    device: str
    metadata: Mapping[str, str]
    reads: list[Read]

    def __repr__(self) -> str:
        return f"<gpumem.Weights: {len(self)} tensors on {self.device}>"


def load(
    path: str | os.PathLike[str],
    device: object = None,
    *,
    names: Iterable[str] | None = None,
    dtype: object = None,
    variant: str | None = None,
    token: str | None = None,
    headers: Mapping[str, str] | None = None,
    direct_io: bool | None = None,
) -> Weights:
    """Load a safetensors file, an index or a model's folder: all its tensors, or those named.

    device is "cuda:N", N, "host", "cpu" or a torch.device. None takes $GPUMEM_DEVICE, else cuda:0, else the host device
    if there is no GPU. "cuda" is PyTorch's current GPU, else cuda:0.

    variant chooses other weights in a folder, such as "fp16". A warning says so if the model may not be all that the
    path stands for, as when that is one shard of several.

    dtype is float32, float16 or bfloat16, by name or as PyTorch's or NumPy's type. Tensors of those three types are
    converted to it as they load, and the others stay as they are.

    path may be an http or https URL, which for a folder ends in a slash. token, a bearer token, and headers go to that
    server alone. direct_io requires or forbids reading around the page cache; None does so for files that it lacks.
    """
    with Model(path, variant, token=token, headers=headers, direct_io=direct_io, dtype=dtype) as model:
        entries = model.entries(names)
        model.warn_of_notes()
        registry.sweep()  # Arrays that have only just been dropped then make room for these.
        pool = _LoadPool(f"load {Path(model.path).name}", device)
        weights = Weights()
        weights.device, weights.metadata = pool.device.name, model.metadata()
        for entry, block in zip(entries, pool.fill(model, entries), strict=True):
            weights[entry.name] = Tensor(entry.name, entry.dtype, entry.shape, entry.size, True, block.address, block)
        weights.reads = model.reads()
        return weights


class _LoadPool(Pool):
    """The pool of one load. The reaper trims it as its blocks go, and closes it after the last."""

    def __init__(self, name: str, device: object) -> None:
        self.reaper = get_reaper()
        super().__init__(name, device=device)
        ordinal = self._device.ordinal
        self.device: GPU | Host = HOST if ordinal < 0 else gpu_at(ordinal)
        self._free = library().gpumem_free
        self._live: set[int] = set()
        self._shrink_is_due = False

    def _kind(self) -> int:
        # The host device's "GPU" pages are shared with forked children, whose tensors a trim here would wipe.
        return _abi.KIND_HOST if self._device.ordinal < 0 else _abi.KIND_GPU

    def fill(self, model: Model, entries: list[Entry]) -> list["_Block"]:
        addresses = (c_void_p * len(entries))()
        arguments = (model.handle, self._handle, numbers_of(entries), len(entries), addresses)
        try:
            with model.loading(lambda: call("model_load", *arguments)):
                pass
        except BaseException:
            for address in filter(None, addresses):  # A Ctrl-C may come too late to cancel the load.
                self._free(address)
            raise
        else:
            self._live.update(filter(None, addresses))
        finally:
            if not self._live:
                self._shrink_soon()
        return [_Block(self, address or 0) for address in addresses]

    def free(self, address: int) -> None:
        """Safe in a finalizer. The library reuses the memory only after a wait for the whole device."""
        self._free(address)
        self._live.discard(address)
        self._shrink_soon()

    def _shrink_soon(self, chore: type[Chore] = Chore) -> None:
        # The default is there because a module's names may be gone at exit.
        if not self._shrink_is_due:
            self._shrink_is_due = True
            self.reaper.add(chore(self._shrink))

    def _shrink(self) -> None:
        self._shrink_is_due = False
        if self._live:
            self.trim()
        else:
            self._close()


class _Block:
    """The memory of one tensor. An empty one has the address 0."""

    __slots__ = ("_pool", "address", "device", "exposed", "reaper")

    def __init__(self, pool: _LoadPool, address: int) -> None:
        self._pool, self.address, self.device, self.reaper, self.exposed = (
            pool,
            address,
            pool.device,
            pool.reaper,
            False,
        )

    def __del__(self) -> None:
        if self.address:
            self._pool.free(self.address)
