"""Graphs, MemPools and torch.compile."""

import contextlib

import torch
from kit import MIB, block, capture, compared, expect_close, expect_same, perceptron, raises, scenario


@compared()
def graphs_in_one_pool():
    model, pool = perceptron().requires_grad_(False), torch.cuda.graph_pool_handle()
    inputs, captured, reserved = torch.randn(16384, 256, device="cuda"), [], []
    for rows in (16384, 8192, 4096, 1024, 64, 1):
        captured.append(capture(lambda rows=rows: model(inputs[:rows]).sum(0), pool))
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
    assert reserved[-1] < 1.5 * reserved[0], reserved
    outputs = []
    for graph, output in captured * 2:
        inputs.normal_()
        bystander = torch.full((4 * MIB,), 7.0, device="cuda")
        graph.replay()
        outputs.append(output.clone())
        expect_same(bystander[::4096], torch.full((1024,), 7.0))
    expect_close(outputs[-1], model(inputs[:1]).sum(0))
    del captured, graph, output, bystander
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 64 * MIB
    return {"outputs": outputs}


@compared()
def training_step_in_a_graph():
    model, batch = torch.nn.Sequential(perceptron(), torch.nn.Dropout(0.1)), torch.randn(64, 256, device="cuda")
    optimizer, side = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.Stream()

    def step():
        optimizer.zero_grad()
        scaled = batch * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            shifted = scaled + 1
        scaled.record_stream(side)
        del scaled
        torch.cuda.current_stream().wait_stream(side)
        loss = model(shifted).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    (graph, loss), losses = capture(step), []
    for _ in range(5):
        batch.normal_()
        graph.replay()
        losses.append(loss.clone())
    return {"losses": losses, "weights": list(model.parameters())}


@scenario()
def mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = block(32 * MIB)
        assert pool.use_count() == 2
    address = inside.data_ptr()
    assert [segment["address"] for segment in torch.cuda.memory_snapshot(pool.id)] == [address]
    del inside
    assert block(32 * MIB).data_ptr() != address
    with torch.cuda.use_mem_pool(pool):
        assert block(32 * MIB).data_ptr() == address
    del pool
    assert torch.cuda.memory_reserved() == 0


@scenario(limit="128MiB")
def captures_that_fail():
    stream, kept = torch.cuda.Stream(), block(1).fill_(1)
    with raises(torch.OutOfMemoryError, "gpumem"), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        kept.fill_(1)
        block(200 * MIB)
    broken = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        broken.capture_begin()
        with raises(RuntimeError):
            torch.cuda.synchronize()
        with raises(RuntimeError):
            broken.capture_end()
    with contextlib.suppress(RuntimeError):  # CUDA may report the failure once more.
        kept.fill_(1)
    block(100 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 32 * MIB


def compile_repeatably(function, **options):
    """Inductor otherwise chooses kernels by timing."""
    from torch._inductor import config

    config.deterministic, config.compile_threads = True, 1
    return torch.compile(function, **options)


@compared()
def compiled_with_graphs():
    from torch._inductor import cudagraph_trees

    first, second = perceptron(), perceptron()
    weights = [*first.parameters(), *second.parameters()]

    def forward(batch, branch):
        hidden = first(batch).tanh()
        torch._dynamo.graph_break()
        return (second(hidden).sin() if branch else second(hidden).cos()).square().mean()

    fast, results = compile_repeatably(forward, mode="reduce-overhead"), []
    # The second branch is recorded after the first graph has been replayed, which takes a checkpoint of the pool.
    for branch in [True] * 4 + [False] * 4 + [True, False]:
        torch.compiler.cudagraph_mark_step_begin()
        batch = torch.randn(64, 256, device="cuda")
        loss = fast(batch, branch)
        gradients = torch.autograd.grad(loss, weights)
        results.append(torch.cat([loss.detach().view(1), *(gradient.flatten() for gradient in gradients)]))
        del loss, gradients
        eager = torch.autograd.grad(forward(batch, branch), weights)
        expect_close(results[-1][1:], torch.cat([gradient.flatten() for gradient in eager]))
    assert cudagraph_trees.get_manager(0, create_if_none_exists=False).debug_checkpointing_counter > 0
    return {"steps": results}


@compared()
def compiled():
    model = perceptron()
    batch = torch.randn(64, 256, device="cuda")
    output = compile_repeatably(model)(batch)
    output.square().mean().backward()
    expect_close(output.detach(), model(batch).detach())
    return {"output": [output], "gradients": [weight.grad for weight in model.parameters()]}
