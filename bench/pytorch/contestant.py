"""PyTorch with one allocator. It answers a line of JSON with another; ../contestant.go is the other end."""

import contextlib
import faulthandler
import gc
import hashlib
import importlib
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from networks import Setting
from scenarios import SCENARIOS, Scenario

Reply = dict[str, Any]


def digest(tensors: list[Any]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        values = tensor.cpu().reshape(-1)
        if not values.isfinite().all():
            raise RuntimeError("a result is not finite, so comparing it would show nothing")
        hashed.update(values.view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()


def free_by_driver() -> int:
    torch.cuda.synchronize()
    return int(torch.cuda.mem_get_info()[0])


class Contestant:
    """Each method without an underscore is a request."""

    def __init__(self, allocator: str, at: Setting) -> None:
        self.allocator, self.at = allocator, at
        self.scenario: Scenario | None = None
        self.held = 0  # bytes, by the driver's count

    def preload(self, module: str) -> Reply:
        importlib.import_module(module)
        return {}

    def open(self, limit: int) -> Reply:
        """Start CUDA. The limit is for gpumem, and 0 is none."""
        if self.allocator == "gpumem":
            importlib.import_module("gpumem.torch").install(limit=limit or None)
        torch.cuda.set_device(self.at.device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles a kernel for every new sequence length
        torch.backends.cudnn.deterministic = True
        probe = torch.ones(1, device=self.at.device)
        if (found := self._allocator_in_use()) != self.allocator:
            raise RuntimeError(f"PyTorch is using the {found} allocator, not the {self.allocator} one")
        del probe
        return {}

    def _allocator_in_use(self) -> str:
        backend: str = torch.cuda.get_allocator_backend()
        if backend != "native":
            return backend
        return "expandable" if any(part["is_expandable"] for part in torch.cuda.memory_snapshot()) else "default"

    def rehearse(self, scenario: str, arguments: dict[str, Any]) -> Reply:
        """Load the scenario's kernels, whose memory the driver would count as the allocator's."""
        self.build(scenario, arguments, 0)
        self.turn()
        live = torch.cuda.memory_stats().get("requested_bytes.all.peak", 0)
        self.release()
        gc.freeze()  # the imported modules, so that the collections between turns are quick
        return {"peak_live": live}

    def build(self, scenario: str, arguments: dict[str, Any], limit: int) -> Reply:
        """The limit is for PyTorch's own allocator, and 0 is none."""
        if limit and self.allocator != "gpumem":
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        if scenario == "load":
            arguments = arguments | {"load_file": self._load_file()}
        random.seed(0)
        torch.manual_seed(0)
        self.held = torch.cuda.memory_reserved()
        with self._counting():
            self.scenario = SCENARIOS[scenario](self.at, **arguments)
        torch.cuda.reset_peak_memory_stats()
        return self._memory()

    def _load_file(self) -> Callable[..., Any]:
        module = importlib.import_module("gpumem.torch" if self.allocator == "gpumem" else "safetensors.torch")
        load_file: Callable[..., Any] = module.load_file
        return load_file

    def turn(self) -> Reply:
        assert self.scenario is not None
        with self._counting():
            gc.collect()
            self.scenario.prepare()
            torch.cuda.synchronize()
            start = time.perf_counter_ns()
            self.scenario.run()
            torch.cuda.synchronize()
            elapsed = time.perf_counter_ns() - start
            results = digest(self.scenario.results())
        return {"nanoseconds": elapsed, "results": results, **self._memory()}

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        """The driver counts for the whole device, so this is right only while the other processes rest."""
        before = free_by_driver()
        yield
        self.held += before - free_by_driver()

    def _memory(self) -> Reply:
        return {"peak_reserved": torch.cuda.max_memory_reserved(), "held": self.held}

    def release(self) -> Reply:
        """Give everything back, so that the next scenario starts from an empty allocator."""
        if self.scenario is not None:
            self.scenario.close()
        self.scenario = None
        torch.cuda.synchronize()
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        if self.allocator != "gpumem":
            torch.cuda.set_per_process_memory_fraction(1.0)
        return {}


def main(allocator: str, device: str, scale: str) -> None:
    serve(lambda: Contestant(allocator, Setting(device, float(scale))))


def serve(make: Callable[[], object]) -> None:
    """Answer requests with the methods of what make returns."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print must not reach the replies
    contestant = make()
    for line in sys.stdin:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request.pop("seconds") * 0.95)  # shows where it hung, before it is killed
        try:
            reply = getattr(contestant, request.pop("request"))(**request)
        except torch.OutOfMemoryError as error:
            reply = {"out_of_memory": str(error)}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)
