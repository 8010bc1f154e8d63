"""Lets model.py run on the host device, which is no GPU, with a PyTorch that has no CUDA.

It replaces gpumem.torch's install and Pool, and Tensor.cuda. The library, the budget, the turns and the sleeps are
real, and the weights lie in a pool's memory. PyTorch's allocator and every CUDA call are left untested.
"""

import ctypes

import gpumem.torch
import torch
from gpumem import _limits, _pools, _torch_turn
from gpumem._library import call, library

device = _pools.open_device("host")
entered = []


class MemberConfig(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("timeout_ms", ctypes.c_uint32),
        ("guarantee", ctypes.c_size_t),
        ("turn_size", ctypes.c_size_t),
    )


def install(budget, name, turn_size):
    config = MemberConfig(ctypes.sizeof(MemberConfig), name.encode(), turn_size=_limits.size_of("the size", turn_size))
    status = library().gpumem_device_join_budget(ctypes.c_uint64(device.handle), budget.encode(), ctypes.byref(config))
    assert status == 0, library().gpumem_last_error()


class Pool(_pools.Pool):
    def __enter__(self):
        entered.append(self)

    def __exit__(self, *exception):
        entered.pop()


def copy_to_pool(tensor):
    if not entered:
        return tensor
    address = ctypes.c_void_p()
    call("alloc", entered[-1]._handle, tensor.nbytes, 0, None, address)
    memory = (ctypes.c_char * tensor.nbytes).from_address(address.value)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


gpumem.torch.install, gpumem.torch.Pool, torch.Tensor.cuda = install, Pool, copy_to_pool
_torch_turn.installed = _torch_turn.has_budget = lambda: True
_torch_turn.ordinal_of = lambda _: "host"
