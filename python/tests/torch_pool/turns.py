"""Turns under a shared budget, against a member that always wants all of it."""

import os
import time
from pathlib import Path

import gpumem.torch
import torch
from kit import block, capture, expect_same, perceptron, raises, uninstalled


def await_sleep(pool):
    while not pool.stats().asleep:
        time.sleep(0.002)


@uninstalled()
def graphs_replay_after_a_sleep():
    socket = os.environ["GPUMEM_TEST_BUDGET"]
    gpumem.torch.install(budget=socket, name="worker")
    with gpumem.torch.turn(), torch.no_grad():
        weights = gpumem.torch.Pool("weights")
        with weights:
            model = perceptron(1024)
        weights.set_unchanged()
        batch, count = torch.randn(512, 1024, device="cuda"), torch.zeros(1 << 20, device="cuda")
        graph, output = capture(lambda: model(batch))
        graph.replay()
        want, side = output.cpu(), torch.cuda.Stream()
    for turns in range(3):
        await_sleep(weights)
        with gpumem.torch.turn():
            output.zero_()
            graph.replay()
            expect_same(output, want)
            expect_same(count, torch.full((1 << 20,), float(turns)))
            with torch.cuda.stream(side):  # The allocator never hears of this stream, whose work outlasts the turn.
                torch.cuda._sleep(200_000_000)
                count += 1
    assert weights.stats().unchanged
    with gpumem.torch.turn():
        with raises(torch.OutOfMemoryError, '"worker" holds'):
            block(2 << 30)
        (hold := Path(socket + ".hold")).touch()
    await_sleep(weights)
    with raises(TimeoutError, "shared budget"), gpumem.torch.turn(timeout=0.05):
        pass
    hold.unlink()
    with gpumem.torch.turn():  # It exits while it falls asleep.
        expect_same(output, want)
