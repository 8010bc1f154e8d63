"""Drives the reference implementation. `read FILE...` describes each file or prints null; `write FILE` makes one."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy


def describe(path: str) -> dict[str, object] | None:
    try:
        tensors = safetensors.deserialize(Path(path).read_bytes())
    except safetensors.SafetensorError:
        return None
    return {
        name: {"dtype": t["dtype"], "shape": t["shape"], "sha256": hashlib.sha256(t["data"]).hexdigest()}
        for name, t in tensors
    }


def write(path: str) -> None:
    random = np.random.default_rng(1)
    tensors = {
        f'{code}{shape} é"\n😀': np.array(random.integers(0, 100, shape), dtype=code)
        for code in ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
        for shape in [(), (0, 3), (7,), (3, 5, 2)]
    }
    safetensors.numpy.save_file(tensors, path, metadata={"format": "np", "é\t": '"😀'})


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    if command == "write":
        write(paths[0])
    print(json.dumps([describe(path) for path in paths]))
