"""Loads a safetensors file, or attaches to its server, and compares every tensor with it. Needs only gpumem."""

import contextlib
import ctypes
import importlib.metadata
import json
import sys
from pathlib import Path

import gpumem


def main(model: str, socket: str | None = None) -> None:
    content = Path(model).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    assert Path(gpumem.__file__).is_relative_to(sys.prefix), gpumem.__file__
    with gpumem.attach(socket) if socket else contextlib.nullcontext(gpumem.load(model)) as shared:
        assert set(shared) == set(header), set(shared)
        for name, entry in header.items():
            tensor = shared[name]
            begin, end = entry["data_offsets"]
            address, _ = tensor.as_bytes().__array_interface__["data"]
            assert ctypes.string_at(address, tensor.nbytes) == content[start + begin : start + end], name
            assert list(tensor.shape) == entry["shape"], name
    print(f"{importlib.metadata.version('gpumem')}: {len(header)} tensors are right")


main(*sys.argv[1:])
