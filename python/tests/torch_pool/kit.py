"""What the scenarios share."""

import contextlib
import ctypes
import hashlib
import threading

import torch
from torch import nn

MIB = 1 << 20


def scenario(**settings):
    """Marks a function that runs after gpumem.torch.install(**settings)."""

    def mark(function):
        function.settings = settings
        return function

    return mark


# The function also runs on PyTorch's own allocator. It returns lists of tensors by name, which must have the same bits.
compared = scenario


def uninstalled():
    """Marks a function that installs by itself."""

    def mark(function):
        function.settings = None
        return function

    return mark


def digest(tensors):
    summary = hashlib.sha256()
    for tensor in tensors:
        on_cpu = tensor.detach().cpu().contiguous().flatten()
        expect(on_cpu.isfinite().all() and on_cpu.any(), "a result is all zeros, or not finite")
        summary.update(ctypes.string_at(on_cpu.data_ptr(), on_cpu.nbytes))
    return summary.hexdigest()


def expect(condition, complaint):
    """For whatever depends on what kernels compute."""
    assert condition, complaint


def expect_same(got, want):
    expect(torch.equal(got.cpu(), want.cpu()), f"got {got.cpu().flatten()[:4]}, want {want.cpu().flatten()[:4]}")


def expect_close(got, want):
    error = (got.cpu() - want.cpu()).abs().max()
    expect(error <= 0.01 * want.cpu().abs().max(), f"they differ by {error}")


@contextlib.contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), f"{error} lacks one of {words}"
    else:
        raise AssertionError(f"it raised no {kind.__name__}")


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def on_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results.pop()


def perceptron(width=256):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).cuda()


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).cuda()


def convolutions():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 8, 3)).cuda()


def train(model, batches, autocast=False):
    """Returns the losses and the final weights."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = (model(batch).float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return [torch.stack(losses), torch.cat([weight.detach().flatten() for weight in model.parameters()])]


def warm_up(step):
    """Libraries must have started before a capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.current_stream().wait_stream(side)


def capture(step, pool=None):
    """Returns the graph, and what the step returned in it."""
    warm_up(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        output = step()
    return graph, output
