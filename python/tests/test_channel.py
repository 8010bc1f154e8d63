import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gpumem
import pytest
from gpumem._cuda import GPU
from rig import Stream, consume, delete, eventually


@pytest.fixture
def channel(owner):
    with gpumem.attach(owner.path) as shared:
        channel = shared.open_channel("jobs")
        assert owner("accept") == "jobs"
        yield channel


def test_the_cpu_takes_turns_with_the_owner(owner, channel):
    for _ in range(3):
        with pytest.raises(TimeoutError):
            channel.wait(timeout=0.01)
        owner("signal")
        channel.wait(timeout=10)
        owner("wait")
        assert owner("sync", count=10) == "waiting"
        channel.signal()
        assert owner("sync", count=10_000) == "passed"


def test_signals_from_before_the_end_count(owner, channel):
    owner("signal")
    owner("end")
    channel.wait(timeout=10)
    channel.check()
    with pytest.raises(gpumem.PeerGoneError, match="jobs"):
        channel.wait(timeout=10)
    with pytest.raises(gpumem.PeerGoneError):
        channel.signal()


def test_closing_fails_the_owners_wait(owner, channel):
    owner("wait")
    channel.close()
    assert owner("sync", count=10_000) == "gone"


def test_the_host_has_no_streams(host_owner, channel):
    with pytest.raises(ValueError, match="no streams"):
        channel.wait(1)


def test_a_forked_child_does_not_hide_its_parents_death(host_owner):
    client = host_owner.run("""
        import os, time
        shared = gpumem.attach(path)
        channel = shared.open_channel()
        if os.fork() == 0:
            for use in shared.take, channel.signal:
                try:
                    use()
                except gpumem.Error as error:
                    print("forked" in str(error), flush=True)
            os.close(1), os.close(2)
            for _ in range(3000):  # until the test's server has closed
                time.sleep(0.01 * os.path.exists(path))
        os._exit(0)
    """)
    assert client.stdout == "True\nTrue\n"
    host_owner.reaches(clients=0)


def test_signals_of_two_streams_land_in_order(gpu_owner, channel):
    first, second = Stream(gpu_owner.device), Stream(gpu_owner.device)
    channel.wait(first)
    channel.signal(first.ptr)
    channel.signal(second)
    gpu_owner("wait")
    assert gpu_owner("sync", count=30) == "waiting"
    assert not first.idle() and not second.idle()
    gpu_owner("signal")
    gpu_owner("wait")
    assert gpu_owner("sync", count=10_000) == "passed"
    channel.check()
    with pytest.raises(TypeError, match="not a CUDA stream"):
        channel.wait("main")


def test_a_stream_is_let_go_when_the_channel_ends(gpu_owner, channel):
    stream = Stream(gpu_owner.device)
    channel.wait(stream)
    time.sleep(0.02)
    assert not stream.idle()
    gpu_owner("end")
    eventually(stream.idle)
    with pytest.raises(gpumem.PeerGoneError):
        channel.check()


def test_release_waits_for_work_on_any_stream(gpu_owner, channel):
    gpu_owner.publish("x", [1])
    stream, managed = Stream(gpu_owner.device), consume(gpumem.attach(gpu_owner.path)["x"])
    channel.wait(stream)
    delete(managed)
    gpu_owner.stays(leases=1)
    gpu_owner("signal")
    gpu_owner.reaches(leases=0)


@pytest.mark.parametrize("method, queue", [("wait", "queue_wait"), ("signal", "queue_store")])
def test_a_full_queue_does_not_keep_a_stream_from_being_let_go(gpu_owner, channel, monkeypatch, method, queue):
    stream, blocked = Stream(gpu_owner.device), threading.Event()
    channel.wait(stream)

    def block_until_there_is_room(*_):
        blocked.set()
        eventually(stream.idle)

    monkeypatch.setattr(GPU, queue, block_until_there_is_room)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(getattr(channel, method), stream)
        assert blocked.wait(10)
        gpu_owner("end")
        call.result()
    with pytest.raises(gpumem.PeerGoneError):
        channel.check()


def test_a_refused_call_uses_up_no_count(gpu_owner, channel, monkeypatch):
    def refuse(*_):
        raise gpumem.Error("capturing")

    monkeypatch.setattr(GPU, "_queue", refuse)
    for method in channel.wait, channel.signal:
        with pytest.raises(gpumem.Error, match="capturing"):
            method(1)
    gpu_owner("signal")
    channel.wait(timeout=10)
    channel.signal()
    gpu_owner("wait")
    assert gpu_owner("sync", count=10_000) == "passed"


def test_a_signal_behind_a_stuck_stream_times_out(gpu_owner, channel):
    stream = Stream(gpu_owner.device)
    channel.wait(stream)
    channel.signal(stream)
    with pytest.raises(TimeoutError, match="earlier signals"):
        channel.signal(timeout=0.02)
    gpu_owner("signal")
    channel.signal(timeout=10)
    for expected in "passed", "passed", "waiting":
        gpu_owner("wait")
        assert gpu_owner("sync", count=30 if expected == "waiting" else 10_000) == expected


def test_timeouts_that_would_not_hold_are_refused(channel):
    for method in channel.wait, channel.signal:
        with pytest.raises(ValueError, match="nan"):
            method(timeout=float("nan"))
        with pytest.raises(ValueError, match="timeout"):
            method(1, timeout=1)
