"""A worker under a shared budget or, given no socket, on PyTorch's own allocator. ../budgettorch.go drives it."""

import importlib
import time
from typing import Any

import torch
from contestant import Reply, serve

LAYERS, WIDTH = 64, 8192


class Worker:
    """Each method without an underscore is a request."""

    def __init__(self, device: str, socket: str, name: str) -> None:
        self.device, self.socket, self.name = device, socket, name
        self.ours: Any = importlib.import_module("gpumem.torch") if socket else None

    def open(self, limit: int) -> Reply:
        if self.ours:
            self.ours.install(budget=self.socket, name=self.name)
        torch.cuda.set_device(self.device)
        torch.set_grad_enabled(False)
        if self.ours and (found := torch.cuda.get_allocator_backend()) != "gpumem":
            raise RuntimeError(f"PyTorch is using the {found} allocator")
        return {}

    def _build(self, size: int) -> None:
        shape = (max(size // LAYERS // WIDTH // 2, 1), WIDTH)
        layers = (torch.randn(shape, dtype=torch.bfloat16, device=self.device) for _ in range(LAYERS))
        self.model = torch.nn.ParameterList(torch.nn.Parameter(layer, requires_grad=False) for layer in layers)

    def _answer(self) -> torch.Tensor:
        """It reads every weight."""
        batch = torch.linspace(-1, 1, WIDTH, device=self.device).to(torch.bfloat16).unsqueeze(0)
        return torch.cat([torch.nn.functional.linear(batch, layer) for layer in self.model]).cpu()

    def _check(self, answer: torch.Tensor) -> None:
        if not torch.equal(answer, self.expected) or not answer.any():
            raise RuntimeError("the model gives another answer after a switch")

    def load(self, size: int) -> Reply:
        with self.ours.turn():
            self.pool = self.ours.Pool("weights")
            with self.pool:
                self._build(size)
            self.pool.set_unchanged()
            self.expected = self._answer()
        return {}

    def switch(self, change: bool) -> Reply:
        """Time a turn up to its first result. With change, write to every weight afterwards."""
        start = time.perf_counter_ns()
        with self.ours.turn():
            begun = time.perf_counter_ns()
            answer = self._answer()
            answered = time.perf_counter_ns()
            self._check(answer)
            if change:
                self.pool.set_unchanged(False)
                for layer in self.model:
                    layer.neg_()
                self.expected = self._answer()
            elif not self.pool.stats().unchanged:
                raise RuntimeError("the weights' pool is no longer unchanged")
        return {"nanoseconds": answered - start, "waited": begun - start}

    def move(self, size: int) -> Reply:
        """Time a switch with no gpumem: one model goes to the CPU, and one comes back."""
        self._build(size)
        self.expected = self._answer()
        start = time.perf_counter_ns()
        self.model.cpu()
        torch.cuda.empty_cache()
        self.model.to(self.device)
        answer = self._answer()
        elapsed = time.perf_counter_ns() - start
        self._check(answer)
        return {"nanoseconds": elapsed}

    def peak(self, size: int, limit: int) -> Reply:
        """Use size bytes for a moment. A limit other than 0 is for PyTorch's own allocator."""
        if limit:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        start = time.perf_counter_ns()
        parts = [torch.full((size // 8,), mark, dtype=torch.uint8, device=self.device) for mark in range(8)]
        if [(int(part.min()), int(part.max())) for part in parts] != [(mark, mark) for mark in range(8)]:
            raise RuntimeError("a tensor holds other bytes")
        return {"nanoseconds": time.perf_counter_ns() - start}

    def unload(self) -> Reply:
        del self.model
        return {}


def main(device: str, socket: str, name: str) -> None:
    serve(lambda: Worker(device, socket, name))
