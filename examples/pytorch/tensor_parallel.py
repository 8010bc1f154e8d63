"""Tensor-parallel decoding in PyTorch: several layers are captured in one CUDA graph, and replayed for each step.

    torchrun --nproc-per-node 2 tensor_parallel.py

Each rank has a slice of every layer, and computes its partial result straight into a user buffer. One call then sums
those over the ranks, adds the residual and normalises it for the next layer. Every step is checked against the unsplit
model. The host device has no CUDA graphs, so there the layers are called for each step.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import gpumem.torch
import torch
from torch.nn.functional import rms_norm, silu

LAYERS, STEPS, TOKENS, HIDDEN, INNER = 4, 8, 8, 256, 1024
DTYPE, EPSILON = torch.bfloat16, 1e-5
TOLERANCE = 0.15  # for bfloat16's rounding of results that reach about 5


class Layer(NamedTuple):
    up: torch.Tensor
    down: torch.Tensor
    norm: torch.Tensor  # of its output

    def slice_for(self, group: gpumem.torch.Group) -> "Layer":
        up, down = self.up.tensor_split(group.size, 1), self.down.tensor_split(group.size, 0)
        return Layer(*(part.contiguous().to(group.device) for part in (up[group.rank], down[group.rank], self.norm)))


def random_layer() -> Layer:
    up, down = torch.randn(HIDDEN, INNER) / HIDDEN**0.5, torch.randn(INNER, HIDDEN) / INNER**0.5
    return Layer(up.to(DTYPE), down.to(DTYPE), (torch.rand(HIDDEN) + 0.5).to(DTYPE))


def unsplit(layers: list[Layer], x: torch.Tensor) -> torch.Tensor:
    x = residual = x.float()
    for layer in layers:
        residual = residual + silu(x @ layer.up.float()) @ layer.down.float()
        x = rms_norm(residual, (HIDDEN,), layer.norm.float(), EPSILON)
    return x


def split(layers: list[Layer], buffers: gpumem.torch.UserBuffers, x: torch.Tensor) -> None:
    """Replace x with the model's output."""
    partial, normed = buffers.acquire(x.shape, DTYPE), buffers.acquire(x.shape, DTYPE)
    residual = x.clone()
    normed.copy_(x)
    for layer in layers:
        torch.mm(silu(normed @ layer.up), layer.down, out=partial)
        buffers.all_reduce_norm(normed, partial, layer.norm, residual=residual, epsilon=EPSILON)
    x.copy_(normed)
    buffers.release(partial)
    buffers.release(normed)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    step()  # cuBLAS must have started before a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    replay: Callable[[], None] = graph.replay
    return replay


def main() -> None:
    group = gpumem.torch.join()
    torch.manual_seed(1)  # so that all ranks have the same model and inputs
    model = [random_layer() for _ in range(LAYERS)]
    layers = [layer.slice_for(group) for layer in model]
    x = torch.zeros(TOKENS, HIDDEN, dtype=DTYPE, device=group.device)
    buffers = group.user_buffers(x.nbytes, min_slots=2)  # A pool cannot grow inside a capture.

    def forward() -> None:
        split(layers, buffers, x)

    if group.device.type == "cuda":
        step, how = captured(forward), f"as replays of one graph on {group.device}"
    else:
        step, how = forward, "on the host device, without a graph"

    for number in range(STEPS):
        tokens = torch.randn(TOKENS, HIDDEN).to(DTYPE)
        x.copy_(tokens)
        step()
        error = (x.cpu().float() - unsplit(model, tokens)).abs().max().item()
        if not error <= TOLERANCE:
            sys.exit(f"rank {group.rank}: step {number} differs from the unsplit model by {error}")

    # One write, so that the ranks' lines do not mix.
    sys.stdout.write(f"rank {group.rank} of {group.size}: {STEPS} steps of {LAYERS} layers are right {how}\n")
    group.close()


if __name__ == "__main__":
    main()
