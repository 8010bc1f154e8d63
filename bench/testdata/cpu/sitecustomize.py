"""Lets the PyTorch sections run on the CPU, by standing in for what they call in torch.cuda and gpumem.torch.

Its byte counts are made up. $PLANT names a fault for the gpumem process to have.
"""

import contextlib
import os
import sys
import types
from unittest import mock

import safetensors.torch
import torch

planted = os.environ.get("PLANT")
installed = False
reserved = 0
GROWTH = 2 << 20


class Stream:
    pass


class Graph:
    def replay(self):
        pass


class Pool(contextlib.nullcontext):
    def set_unchanged(self, unchanged=True):
        self.unchanged = unchanged

    def stats(self):
        return self


def install(limit=None, budget=None, name=None):
    global installed
    installed = planted != "no effect"
    if planted == "other results":
        torch.manual_seed = lambda seed, real=torch.manual_seed: real(seed + 1)


def synchronize():
    global reserved
    reserved += GROWTH


def empty_cache():
    global reserved
    reserved = 0


def max_memory_reserved():
    return reserved // 4 if installed and planted == "hidden memory" else reserved


def graph_pool_handle():
    if installed and planted == "crash in graphs":
        print("the capture broke", file=sys.stderr, flush=True)
        os._exit(1)


def limit_fraction(fraction):
    if fraction < 1 and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        raise torch.OutOfMemoryError("it does not fit")


for name, stand_in in {
    "set_device": lambda device: None,
    "synchronize": synchronize,
    "empty_cache": empty_cache,
    "get_allocator_backend": lambda: "gpumem" if installed else "native",
    "memory_snapshot": lambda: [{"is_expandable": "PYTORCH_CUDA_ALLOC_CONF" in os.environ}],
    "memory_stats": lambda: {"requested_bytes.all.peak": 100 << 20},
    "memory_reserved": lambda: reserved,
    "max_memory_reserved": max_memory_reserved,
    "reset_peak_memory_stats": lambda: None,
    "mem_get_info": lambda: ((8 << 30) - reserved, 8 << 30),
    "set_per_process_memory_fraction": limit_fraction,
    "Stream": Stream,
    "stream": lambda stream: contextlib.nullcontext(),
    "graph_pool_handle": graph_pool_handle,
    "CUDAGraph": Graph,
    "graph": lambda graph, pool, stream: contextlib.nullcontext(),
}.items():
    mock.patch.object(torch.cuda, name, stand_in).start()  # fails if PyTorch has no such name
torch._C._cuda_clearCublasWorkspaces = lambda: None
torch.set_num_threads(1)
sys.modules["gpumem.torch"] = types.SimpleNamespace(
    install=install, load_file=safetensors.torch.load_file, Pool=Pool, turn=contextlib.nullcontext
)
