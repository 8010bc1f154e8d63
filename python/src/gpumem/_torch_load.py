"""Loading a model into PyTorch's own tensors."""

import os
from collections.abc import Iterator
from ctypes import c_void_p
from functools import partial
from itertools import pairwise

import torch

from ._errors import Error
from ._library import call
from ._model import Entry, Model, numbers_of
from ._pools import open_device

# New GPU memory takes a good part of the time that filling it does, so each batch is allocated while the one before it
# loads. Each batch also has to start and drain the loader, so they grow, but no faster than that can hide.
_FIRST_BATCH_BYTES, _BATCH_GROWTH = 256 << 20, 2


def load_file(
    filename: str | os.PathLike[str], device: str | int | torch.device | None = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """Load a safetensors file as safetensors.torch.load_file does. It also takes an index or a model's folder.

    The tensors come from PyTorch's current allocator, on its current stream, and are complete when this returns.
    A device of None is the CPU. backend may be "mmap" or "pread", and has no effect.
    """
    if backend not in ("mmap", "pread"):
        raise ValueError(f'the backend is {backend!r}; give "mmap" or "pread", or leave it out')
    target = _target("cpu" if device is None else device)
    on_gpu = target.type == "cuda"
    stream = torch.cuda.current_stream(target).cuda_stream if on_gpu else None
    with Model(filename) as model:
        # Whoever names a file asks for that alone, and callers of safetensors' function go from shard to shard.
        if os.path.isdir(model.path) or model.path.endswith((".json", "/")):
            model.warn_of_notes()
        entries = model.entries()
        layouts = [_layout(entry) for entry in entries]
        handle = open_device(target.index if on_gpu else "host").handle

        def fill(batch: list[Entry], into: list[torch.Tensor]) -> None:
            addresses = (c_void_p * len(into))(*(tensor.data_ptr() for tensor in into))
            call("model_load_into", model.handle, handle, stream, numbers_of(batch), len(batch), addresses)

        def allocate(part: slice) -> list[torch.Tensor]:
            return [torch.empty(shape, dtype=dtype, device=target) for shape, dtype in layouts[part]]

        parts = [*_batches(entries), slice(0)]
        tensors = allocate(parts[0])
        for part, following in pairwise(parts):
            with model.loading(partial(fill, entries[part], tensors[part])):
                tensors += allocate(following)
    return {entry.name: tensor for entry, tensor in zip(entries, tensors, strict=True)}


def _target(device: str | int | torch.device) -> torch.device:
    target = (
        torch.device("cuda", device) if isinstance(device, int) else torch.device("cpu" if device == "host" else device)
    )
    if target.type not in ("cpu", "cuda"):
        raise ValueError(f'the device is {device!r}; load_file loads to "cpu" or "cuda:N"')
    if target.type == "cuda" and target.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return target


def _layout(entry: Entry) -> tuple[tuple[int, ...], torch.dtype]:
    shape, name = entry.shape, entry.dtype
    advice = "load it with gpumem.load, and use its as_bytes()"
    if name == "float4_e2m1fn":  # PyTorch's element is a pair of these, along the last dimension.
        if not shape or shape[-1] % 2:
            raise Error(f"PyTorch needs an even last dimension for {name}, and {entry.name!r} has {shape}; {advice}")
        shape, name = (*shape[:-1], shape[-1] // 2), name + "_x2"
    dtype = getattr(torch, name, None)
    if dtype is None:
        raise Error(f"{entry.name!r} is {entry.dtype}, which PyTorch {torch.__version__} lacks; {advice}")
    return shape, dtype


def _batches(entries: list[Entry]) -> Iterator[slice]:
    start, size, enough = 0, 0, _FIRST_BATCH_BYTES
    for end, entry in enumerate(entries, 1):
        size += entry.size
        if size >= enough or end == len(entries):
            yield slice(start, end)
            start, size, enough = end, 0, enough * _BATCH_GROWTH
