"""What the scenarios share, beside those of torch_pool/kit.py."""

import torch


def on_host(group):
    return group._device._opened.ordinal < 0


def finish(group):
    if not on_host(group):
        torch.cuda.synchronize()


def replayer(group, step):
    """Captures step in PyTorch's default, global mode. The host device has no graphs, and calls it each time."""
    if on_host(group):
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def expect_all(group, tensor, value):
    finish(group)
    got = tensor.cpu().double()
    assert got.numel() and (got == value).all(), f"got {got.unique()}, want {value}"


def total(group):
    """The sum of rank + 1 over the ranks."""
    return group.size * (group.size + 1) // 2
