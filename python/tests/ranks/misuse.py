"""Bad input, and closing."""

import copy
import os
import signal
import time
from unittest import mock

import gpumem.torch
import torch
from gpumem import _library
from kit import raises, scenario
from tools import expect_all, finish, total


@scenario()
def bad_arguments(group):
    memory, pool = group.multicast(4096), group.user_buffers(1024)
    x, out = memory.tensor((4, 16), torch.bfloat16), memory.tensor((4, 16), torch.bfloat16, 64)
    own, weight = torch.ones_like(x), torch.ones_like(x[0])
    released = pool.acquire(4, torch.float32)
    pool.release(released)

    def norm(out=out, x=x, weight=weight, epsilon=1e-5, **others):
        memory.all_reduce_norm(out, x, weight, epsilon=epsilon, **others)

    for kind, words, call in [
        (ValueError, "timeout is 0", lambda: gpumem.torch.join(timeout=0)),
        (TypeError, "number of seconds", lambda: gpumem.torch.join(heartbeat_timeout="1")),
        (ValueError, "not a size", lambda: group.multicast("much")),
        (ValueError, "the size is -1", lambda: group.multicast(-1)),
        (gpumem.Error, "the size is 0", lambda: group.multicast(0)),
        (gpumem.Error, "4096 bytes", lambda: group.multicast(4096 + group.rank)),
        (gpumem.Error, "MinSlots", lambda: group.user_buffers(8, min_slots=2, max_slots=1)),
        (TypeError, "cannot be pickled", lambda: copy.copy(memory)),
        (TypeError, "torch.dtype", lambda: memory.tensor(1, "float32")),
        (ValueError, "quantizer", lambda: memory.tensor(1, torch.qint8)),
        (TypeError, "a dimension is 1.5", lambda: memory.tensor((1.5,), torch.int8)),
        (ValueError, "a dimension is -1", lambda: memory.tensor((-1, -1), torch.int8)),
        (ValueError, "too large", lambda: pool.acquire((0, 1 << 32, 1 << 32), torch.int8)),
        (ValueError, "do not fit in a block of 4096", lambda: memory.tensor(1024, torch.int32, 1)),
        (ValueError, "the offset", lambda: memory.tensor(1, torch.int32, 1 << 62)),
        (ValueError, "the rank is -1", lambda: memory.tensor(1, torch.int8, rank=-1)),
        (gpumem.Error, "rank 99", lambda: memory.tensor(1, torch.int8, rank=99)),
        (ValueError, "the rank is 4294967296", lambda: memory.signal(1 << 32)),
        (gpumem.Error, "rank 99", lambda: memory.broadcast(x, 99)),
        (TypeError, "x is a list", lambda: memory.all_reduce([1.0])),
        (ValueError, "x is on meta", lambda: memory.all_reduce(torch.empty(4, device="meta"))),
        (ValueError, "not contiguous", lambda: memory.all_reduce(x.T)),
        (ValueError, "9 dimensions", lambda: memory.all_reduce(memory.tensor((1,) * 9, torch.float32))),
        (ValueError, "complex128", lambda: memory.all_reduce(memory.tensor(1, torch.complex128))),
        (gpumem.Error, "int32", lambda: memory.all_reduce(memory.tensor(4, torch.int32))),
        (gpumem.Error, "equal parts", lambda: memory.all_gather(memory.tensor(group.size + 1, torch.int8))),
        (ValueError, "this rank's block", lambda: memory.all_reduce(own)),
        (ValueError, "acquired buffer", lambda: pool.all_reduce(x)),
        (ValueError, "acquired buffer", lambda: pool.all_reduce(released)),
        (gpumem.Error, "release user buffer", lambda: pool.release(released)),
        (gpumem.Error, "release user buffer", lambda: pool.release(own)),
        (TypeError, "NoneType", lambda: pool.release(None)),
        (gpumem.Error, "1028 bytes", lambda: pool.acquire(257, torch.float32)),
        (ValueError, "tensor out", lambda: norm(out=own)),
        (TypeError, "weight is a NoneType", lambda: norm(weight=None)),
        (TypeError, "epsilon is a Tensor", lambda: norm(epsilon=weight[0])),
        (ValueError, "residual is not contiguous", lambda: norm(residual=weight.expand(4, 16))),
        (gpumem.Error, "Weight has the shape", lambda: norm(weight=weight[:8])),
        (gpumem.Error, "Residual holds float32", lambda: norm(residual=own.float())),
        (gpumem.Error, "needs a Scale", lambda: norm(out=memory.tensor((4, 16), torch.float8_e4m3fn, 128))),
        (gpumem.Error, "out overlaps x", lambda: norm(out=x)),
        (gpumem.Error, "Epsilon", lambda: norm(epsilon=float("nan"))),
        (ValueError, "this rank's block", lambda: memory.gather_residual(own)),
    ]:
        with raises(kind, words):
            call()
    memory.all_reduce(x.fill_(group.rank + 1))
    expect_all(group, x, total(group))


@scenario()
def ctrl_c_ends_a_join(group):
    """The others come only after the interruption, so that join then succeeds, and must fail its group."""

    def interrupted(name, *arguments):
        if name == "group_join":
            os.kill(os.getpid(), signal.SIGUSR1)  # A job in the background ignores SIGINT.
        _library.call(name, *arguments)

    if group.rank == 0:
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        with raises(KeyboardInterrupt), mock.patch("gpumem._torch_group.call", interrupted):
            gpumem.torch.join(timeout=30)
    group.barrier()
    if group.rank != 0:
        with raises(gpumem.GroupFailedError, "its join was interrupted"):
            gpumem.torch.join(timeout=30).barrier()
    group.barrier()


def interrupt(group, wait):
    """Only rank 0 makes the call. The others may learn of its failure before they have left the barrier."""
    if group.rank == 0:
        group.barrier()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with raises(KeyboardInterrupt):
            wait()
    else:
        with raises(gpumem.GroupFailedError, "its wait was interrupted"):
            group.barrier()
            while True:
                group.check()
                time.sleep(0.01)
    if group.rank == 0 and wait == group.close:
        with raises(ValueError, "is closed"):
            group.check()
        return
    with raises(gpumem.GroupFailedError, "its wait was interrupted"):
        group.close()


@scenario()
def ctrl_c_ends_a_barrier(group):
    interrupt(group, group.barrier)


@scenario()
def ctrl_c_ends_an_allocation(group):
    interrupt(group, lambda: group.multicast(64))


@scenario()
def ctrl_c_ends_the_close_of_memory(group):
    interrupt(group, group.multicast(64).close)


@scenario()
def ctrl_c_ends_the_close_of_a_group(group):
    group.user_buffers(64)
    interrupt(group, group.close)


@scenario()
def closing(group):
    memory, pool = group.multicast(64), group.user_buffers(64)
    view, buffer = memory.tensor(4, torch.int32)[1:], [pool.acquire(4, torch.int32)]
    for close in (memory.close, pool.close, group.close):
        with raises(gpumem.BusyError, "while a tensor is on it"):
            close()
    expect_all(group, view, 0)
    buffer.append(buffer)  # Only the garbage collector frees this.
    del view, buffer
    memory.close()
    memory.close()
    group.close()
    for call in (lambda: memory.tensor(1, torch.int8), lambda: pool.acquire(1, torch.int8), group.barrier):
        with raises(ValueError, "is closed"):
            call()


@scenario()
def an_exit_waits_for_the_others(group):
    """It comes last in its job."""
    memory = group.multicast(64)
    memory.tensor(1, torch.int32).fill_(7)
    memory.barrier()
    finish(group)
    if group.rank != 0:
        time.sleep(1)
        group.check()
        expect_all(group, memory.tensor(1, torch.int32, rank=0), 7)
    return "leave open"
