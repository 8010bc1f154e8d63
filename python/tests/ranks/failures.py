"""Rank 1 of two is killed in the middle of a replay. Each scenario is a job of its own."""

import os
import signal
import threading
import time
from pathlib import Path

import gpumem
import torch
from kit import raises, scenario
from tools import expect_all, finish, on_host, replayer

READY = Path(os.environ["GPUMEM_RENDEZVOUS"], "ready")


def die_once_the_other_is_ready():
    while not READY.exists():
        time.sleep(0.01)
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)


def until_the_last_replay(group):
    """Rank 1 needs a signal between its two sums, and the last replay gets none. Only rank 0 returns."""
    memory = group.multicast(4096)
    x = memory.tensor(1024, torch.float32)

    def step():
        memory.all_reduce(x)
        if group.rank == 1:
            memory.wait(0)
        memory.all_reduce(x)

    replay = replayer(group, step)
    for _ in range(3):
        x.fill_(group.rank + 1)
        if group.rank == 0:
            memory.signal(1)
        replay()
        expect_all(group, x, 6)
    if group.rank == 1:
        threading.Thread(target=die_once_the_other_is_ready, daemon=True).start()
        replay()
        threading.Event().wait()
    READY.touch()
    return memory, x, replay


def expect_failed(group, memory, x):
    for call in (group.check, group.barrier, lambda: memory.all_reduce(x)):
        with raises(gpumem.GroupFailedError, "rank 1"):
            call()


@scenario()
def the_survivor_gets_an_error(group):
    memory, x, replay = until_the_last_replay(group)
    with raises(gpumem.GroupFailedError if on_host(group) else RuntimeError):
        replay()
        finish(group)
    expect_failed(group, memory, x)
    os.write(1, b"rank 0 passed failures.the_survivor_gets_an_error\n")
    os._exit(0)  # PyTorch may abort as it tidies up a lost device.


@scenario(device_fault=False)
def the_survivor_can_keep_its_device(group):
    memory, x, replay = until_the_last_replay(group)
    for _ in range(2):
        replay()
        finish(group)
    expect_failed(group, memory, x)
    expect_all(group, torch.ones(4, device=group.device) * 2, 2)
    del x, replay
    with raises(gpumem.GroupFailedError, "rank 1"):
        group.close()
