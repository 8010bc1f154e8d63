"""Times safetensors.torch.load_file. It takes a device and a number of runs, and a file's path on standard input."""

import json
import sys
import time

import torch
from safetensors.torch import load_file


def load_once(path: str, device: str) -> int:
    """Returns the nanoseconds of one load into an empty cache."""
    torch.cuda.empty_cache()
    torch.cuda.synchronize(device)
    start = time.perf_counter_ns()
    tensors = load_file(path, device=device)
    torch.cuda.synchronize(device)
    elapsed = time.perf_counter_ns() - start
    del tensors
    return elapsed


def main() -> None:
    device, runs = sys.argv[1], int(sys.argv[2])
    torch.cuda.set_device(device)
    torch.ones(1).to(device)  # starts CUDA
    path = sys.stdin.read()
    load_once(path, device)  # warms up, as our side does
    print(json.dumps({"nanoseconds": [load_once(path, device) for _ in range(runs)]}))


if __name__ == "__main__":
    main()
