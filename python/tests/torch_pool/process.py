"""Installing, forking, signals, exit, and what shows a running process's memory."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import gpumem.torch
import torch
from gpumem._pools import serve_page, set_limit
from kit import MIB, block, raises, scenario, uninstalled


@uninstalled()
def too_late():
    with raises(gpumem.Error, "call gpumem.torch.install first"):
        gpumem.torch.Pool("early")
    block(1)
    with raises(gpumem.Error, "before anything uses CUDA"):
        gpumem.torch.install()
    assert block(1).is_cuda and torch.cuda.get_allocator_backend() == "native"


def use_the_gpu():
    with raises(torch.OutOfMemoryError, "gpumem", "64.0 MiB"):
        block(100 * MIB)


@uninstalled()
def fork_after_install():
    for limit in ("64MiB", 64 * MIB, None):
        gpumem.torch.install(limit)
    with raises(gpumem.Error, "installed already"):
        gpumem.torch.install("1GiB")
    child = multiprocessing.get_context("fork").Process(target=use_the_gpu)
    child.start()
    child.join()
    assert child.exitcode == 0
    set_limit("128MiB", 0)  # It comes before PyTorch's first use of the GPU, and still has the last word.
    assert len(block(100 * MIB)) == torch.cuda.max_memory_allocated()


@scenario()
def control_c():
    kept = block(MIB)
    for _ in range(3):
        with raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                block(MIB)
    assert torch.cuda.memory_allocated() == len(kept)


@scenario()
def page():
    with gpumem.torch.Pool("kv-cache"):
        kept = block(6 * MIB)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(serve_page(device=0)) as response:
        text = response.read().decode()
    assert "kv-cache" in text and f"{len(kept) / MIB} MiB" in text


LEAVES_A_MESS = """
import faulthandler, os, torch, gpumem.torch
faulthandler.enable()
os.environ["GPUMEM_TRACE"] = "run.csv"
gpumem.torch.install()
torch.empty(12345 * 512, dtype=torch.uint8, device="cuda")
weight = torch.ones(64, 64, device="cuda", requires_grad=True)
(weight @ weight).sum().backward()
graph, private, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool(), gpumem.torch.Pool("asleep")
with pool, torch.cuda.graph(graph):
    doubled = weight.detach() * 2
pool.sleep()
torch.cuda.set_stream(torch.cuda.Stream())
cycle = [torch.ones(9, device="cuda")]
cycle.append(cycle)
"""


@uninstalled()
def trace_and_exit():
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, "-c", LEAVES_A_MESS], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0 and "gpumem:" not in done.stderr, done
        log = Path(folder, "run.csv").read_text()
    events = [line.split(",")[2] for line in log.splitlines() if f",{12345 * 512}," in line]
    assert events == ["allocate", "free"], log
