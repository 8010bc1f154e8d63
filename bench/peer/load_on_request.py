"""Times safetensors.torch.load_file once for each path on standard input. It takes a device, and prints nanoseconds."""

import sys
import time

import torch
from safetensors.torch import load_file

device = sys.argv[1]
torch.ones(1).to(device)  # starts CUDA
for line in sys.stdin:
    start = time.perf_counter_ns()
    tensors = load_file(line.rstrip("\n"), device=device)
    torch.cuda.synchronize(device)
    elapsed = time.perf_counter_ns() - start
    del tensors  # A file that is still mapped cannot be evicted.
    torch.cuda.empty_cache()
    print(elapsed, flush=True)
