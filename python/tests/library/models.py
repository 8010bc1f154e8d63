"""Models to load, and what they hold."""

import json
import os
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

DEVICE = os.environ["GPUMEM_TEST_DEVICE"]
CASES = Path(os.environ.get("GPUMEM_TEST_CASES") or Path(__file__).parents[3] / "safetensors/testdata")
EXPECTED = json.loads((CASES / "expected.json").read_text())
GOOD = [name for name, tensors in EXPECTED.items() if tensors]
BAD = [name for name, tensors in EXPECTED.items() if not tensors]
MIB = 1 << 20


def write(path, tensors):
    """Write a file of tensors that are each a type, a shape and bytes."""
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *(data for _, _, data in tensors.values())]))
    return path


def write_rows(path, count, size):
    """Write tensors of bytes named "1", "2" and so on, each filled with its number."""
    return write(path, {str(n): ("U8", [size], np.full(size, n, "u1").tobytes()) for n in range(1, count + 1)})


def run(script, *arguments, **environment):
    """Run a program that must succeed in silence on its standard error, and return what it printed."""
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout
