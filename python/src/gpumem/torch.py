"""PyTorch on gpumem's memory. Install it before anything uses CUDA, and the rest of the program is unchanged:

    import gpumem.torch
    gpumem.torch.install(limit="60GiB")

A named pool has a limit and a sleep of its own:

    pool = gpumem.torch.Pool("policy")
    with pool:
        model = build_model().cuda()
    pool.sleep()  # gives its GPU memory back
    pool.wake()   # restores every tensor at its old address, so that graphs still replay
"""

from ._torch_allocator import install
from ._torch_load import load_file
from ._torch_pool import Pool

__all__ = ["Pool", "install", "load_file"]
