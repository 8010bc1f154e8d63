"""The fused sum, residual and norm, against float64."""

import gpumem.torch
import torch
from kit import scenario
from tools import replayer

EPSILON = 1e-5
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


class Case:
    """Every rank draws the inputs of all."""

    def __init__(self, group, tokens, hidden, dtype):
        self.parts = torch.randn(group.size, tokens, hidden).to(dtype)
        self.residual, self.bias = torch.randn(tokens, hidden).to(dtype), torch.randn(hidden).to(dtype)
        self.weight = (torch.rand(hidden) + 0.5).to(dtype)
        self.added = self.parts.double().sum(0) + self.residual.double()
        self.normed = self.added * (self.added.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * self.weight.double()


def expect_near(got, want, relative=0.02, absolute=0.05):
    torch.testing.assert_close(got.cpu().double(), want, rtol=relative, atol=absolute)


@scenario()
def in_multicast_memory(group):
    memory = group.multicast("8MiB")
    for tokens, hidden, dtype in ((1, 8, torch.float16), (5, 2880, torch.bfloat16), (301, 2048, torch.bfloat16)):
        x, out, residual = (memory.tensor((tokens, hidden), dtype, n * tokens * hidden) for n in range(3))
        weight, bias = (torch.empty(hidden, dtype=dtype, device=group.device) for _ in range(2))

        def step(x=x, out=out, residual=residual, weight=weight, bias=bias):
            memory.all_reduce_norm(out, x, weight, bias=bias, residual=residual, epsilon=EPSILON)
            memory.gather_residual(residual)

        replay = replayer(group, step)
        for call in (replay, step, replay):
            case = Case(group, tokens, hidden, dtype)
            x.copy_(case.parts[group.rank]), residual.copy_(case.residual)
            weight.copy_(case.weight), bias.copy_(case.bias)
            call()
            expect_near(out, case.normed + case.bias.double())
            expect_near(residual, case.added)


@scenario()
def in_user_buffers(group):
    tokens, hidden, dtype, scale = 130, 80, torch.float16, 0.25
    pool, case = group.user_buffers("64KiB", min_slots=5), Case(group, tokens, hidden, dtype)
    x, added = pool.acquire((2, tokens // 2, hidden), dtype), pool.acquire((2, tokens // 2, hidden), dtype)
    fp8 = pool.acquire(x.shape, torch.float8_e4m3fn)
    fp4 = pool.acquire((2, tokens // 2, hidden // 2), torch.float4_e2m1fn_x2)
    scales = pool.acquire(gpumem.torch.block_scales_size(tokens, hidden), torch.float8_e4m3fn)
    assert len(scales) == 256 * 8
    mine, residual = (part.view(x.shape).to(group.device) for part in (case.parts[group.rank], case.residual))
    weight = torch.nn.Parameter(case.weight.to(group.device))
    common = {"residual": residual, "residual_out": added, "scale": scale, "epsilon": EPSILON}

    def step():
        pool.all_reduce_norm(fp8, x.copy_(mine), weight, **common)
        pool.all_reduce_norm(fp4, x.copy_(mine), weight, block_scales=scales, **common)
        pool.gather_residual(added)

    replayer(group, step)()
    expect_near(added.view(tokens, hidden), case.added)
    expect_near(residual.view(tokens, hidden), case.residual.double(), 0, 0)
    expect_near(fp8.cpu().double().view(tokens, hidden) * scale, case.normed, relative=0.07)

    pairs = fp4.view(torch.uint8).cpu().long().view(tokens, -1)
    values = E2M1[torch.stack([pairs & 15, pairs >> 4], -1).view(tokens, hidden)]
    # The tiles are [row // 128][group // 4][row % 32][row % 128 // 32][group % 4].
    by_row = scales.cpu().double().view(2, 2, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(256, 8)
    unit = by_row[:tokens, : hidden // 16].repeat_interleave(16, 1) * scale
    assert ((values * unit - case.normed).abs() <= unit + 0.02).all()  # The widest step of float4 is 2.
