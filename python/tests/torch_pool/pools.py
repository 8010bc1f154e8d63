"""Named pools."""

import torch
from gpumem.torch import Pool
from kit import MIB, block, capture, expect_same, on_new_thread, perceptron, raises, scenario


@scenario()
def nesting_and_limits():
    outer, inner = Pool("outer"), Pool("inner", "16MiB", "cuda")
    with outer:
        kept = [block(MIB)]
        with inner:
            kept += [block(2 * MIB), on_new_thread(lambda: block(4 * MIB))]
            with raises(torch.OutOfMemoryError, "inner", "16.0 MiB"):
                block(20 * MIB)
        kept += [block(8 * MIB), block(0).resize_(32 * MIB), block(8)]  # Two have the sizes of shared state.
    kept.append(block(16 * MIB))
    assert (outer.stats().in_use, inner.stats().in_use) == (41 * MIB + 512, 2 * MIB)
    assert torch.cuda.memory_allocated() == 63 * MIB + 512
    inner.sleep()
    with inner, raises(RuntimeError, "asleep"):
        block(1)
    torch.cuda.empty_cache()
    kept.clear()
    inner.close()
    with raises(ValueError, "closed"), inner:
        pass


@scenario()
def backward_in_a_pool():
    pool, model = Pool("gradients"), perceptron()
    with pool, torch.autograd.set_multithreading_enabled(False):
        model(torch.randn(8, 256, device="cuda")).sum().backward()
    assert pool.stats().in_use == sum(weight.nbytes for weight in model.parameters())


class Sleeper:
    """A model with a graph, all in a pool of its own."""

    def __init__(self, name):
        self.pool = Pool(name)
        with self.pool, torch.no_grad():
            self.model, self.batch = perceptron(512), torch.randn(4096, 512, device="cuda")
            self.eager = self.run().cpu()
            self.graph, (self.output, self.noise) = capture(lambda: (self.run(), torch.rand(128, device="cuda")))
            self.graph.replay()
            self.replayed = self.output.cpu()

    def run(self):
        return self.model(self.batch) @ self.model[2].weight  # by cuBLASLt, and then by cuBLAS

    def check(self):
        with self.pool, torch.no_grad():
            expect_same(self.run(), self.eager)
        self.output.zero_()
        self.graph.replay()
        expect_same(self.output, self.replayed)


@scenario()
def two_models_take_turns():
    """The second uses cuBLAS's workspaces and the graphs' random state, which the first made, while that sleeps."""
    first = Sleeper("first")
    stats = first.pool.stats()
    assert stats.graphs >= first.output.nbytes
    tensors = first.batch.nbytes + sum(weight.nbytes for weight in first.model.parameters())
    assert stats.in_use - tensors in (0, 1024)  # Newer versions give each graph a random state of its own.
    before = torch.cuda.memory_reserved()
    first.pool.sleep()
    assert first.pool.stats().reserved == 0 and torch.cuda.memory_reserved() == before - stats.reserved
    second = Sleeper("second")
    for awake, asleep in [(second, first), (first, second)] * 2:
        awake.check()
        awake.pool.sleep()
        asleep.pool.wake()
