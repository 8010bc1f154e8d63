"""Turning the frames of a take into tensors."""

import base64
import math
from typing import NamedTuple

from ._dtypes import DTYPES
from ._memory import Lease, Region, Session
from ._tensor import Tensor
from ._wire import Frame


class Description(NamedTuple):
    """What belongs to the tensors of one take."""

    generation: int
    metadata: dict[str, str]
    config: bytes | None


def take(session: Session, names: list[str] | None) -> tuple[dict[str, Tensor], Description]:
    """Take the names, or given None, everything. After a failure the leases are released, like any unused ones."""
    tensors: dict[str, Tensor] = {}
    chunks: dict[int, Region | None] = {}
    description = Description(0, session.metadata, None)

    def accept(frame: Frame, fds: list[int]) -> None:
        nonlocal description
        if generation := int(frame.get("generation", 0)):
            config = base64.b64decode(frame.get("config", "")) or None
            description = Description(generation, dict(frame.get("metadata") or {}), config)
        entries, offered = frame.get("tensors") or [], frame.get("chunks") or []
        leases = [Lease(session, entry.get("lease", 0)) for entry in entries]
        if len(fds) < len(offered):
            raise ValueError(f"{len(offered)} chunks came with {len(fds)} descriptors")
        chunks.update((chunk.get("id", 0), None) for chunk in offered)
        for chunk, fd in zip(offered, fds, strict=False):
            chunks[chunk.get("id", 0)] = _map(session, chunk, fd)
        if all(chunks.values()):  # otherwise an earlier frame has failed
            for entry, lease in zip(entries, leases, strict=True):
                tensor = _tensor(entry, lease, chunks)
                tensors[tensor.name] = tensor

    try:
        session.connection.ask({"op": "take", "all": names is None, "names": names or [], "describe": True}, accept)
        return dict(tensors), description
    finally:
        tensors.clear()  # a traceback must not hold them
        chunks.clear()


def _map(session: Session, chunk: Frame, fd: int) -> Region:
    region = session.chunks.get(chunk.get("id", 0))
    if region is None:
        device, size = session.device, chunk["size"]
        region = Region(device.map(fd, size, chunk.get("writable", False)), size, device.unmap)
        session.chunks[chunk.get("id", 0)] = region
    return region


def _tensor(entry: Frame, lease: Lease, chunks: dict[int, Region | None]) -> Tensor:
    name, dtype, shape = entry.get("name", ""), entry["dtype"], tuple(entry.get("shape") or ())
    size, offset, address = entry.get("size", 0), entry.get("offset", 0), 0
    element = DTYPES.get(dtype)
    if min(shape, default=0) < 0 or (element and size != (math.prod(shape) * element.bits + 7) // 8):
        raise ValueError(f"{name!r} has {size} bytes for {dtype} {shape}")
    if size:
        lease.chunk = chunks[entry.get("chunk", 0)]
        if not lease.chunk or not 0 <= offset <= offset + size <= lease.chunk.size:
            raise ValueError(f"{name!r} lies outside its chunk")
        address = lease.chunk.address + offset
    return Tensor(name, dtype, shape, size, entry.get("writable", False), address, lease)
