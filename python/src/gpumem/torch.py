"""PyTorch on gpumem's memory. Install it before anything uses CUDA, and the rest of the program is unchanged:

    import gpumem.torch
    gpumem.torch.install(limit="60GiB")

A named pool has a limit and a sleep of its own:

    pool = gpumem.torch.Pool("policy")
    with pool:
        model = build_model().cuda()
    pool.sleep()  # gives its GPU memory back
    pool.wake()   # restores every tensor at its old address, so that graphs still replay

Processes that share a server's budget can take turns, and sleep in between if another needs the room:

    gpumem.torch.install(budget="/run/gpumem.sock")
    with gpumem.torch.turn():
        answer = model(batch).cpu()

The ranks of a job sum their tensors in memory that all of them reach, inside torch.cuda.graph too. It needs no install:

    buffers = gpumem.torch.join().user_buffers("16MiB")
    y = torch.mm(x, weight, out=buffers.acquire((tokens, hidden), torch.bfloat16))
    buffers.all_reduce(y)
"""

from ._torch_allocator import install
from ._torch_collectives import block_scales_size
from ._torch_group import Group, join
from ._torch_load import load_file
from ._torch_multicast import MulticastMemory
from ._torch_pool import Pool
from ._torch_turn import turn
from ._torch_userbuf import UserBuffers

__all__ = [
    "Group",
    "MulticastMemory",
    "Pool",
    "UserBuffers",
    "block_scales_size",
    "install",
    "join",
    "load_file",
    "turn",
]
