"""Sums a model's tensor "w" over the ranks of a job. Needs gpumem with its library, and PyTorch."""

import sys

import gpumem.torch

w = gpumem.torch.load_file(sys.argv[1])["w"]
group = gpumem.torch.join()
buffers = group.user_buffers("4KiB")
x = buffers.acquire(w.shape, w.dtype).copy_(w)
buffers.all_reduce(x)
print(gpumem.__file__, x.tolist())
