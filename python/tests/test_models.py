"""Named models, their generations, and waiting for an owner."""

import concurrent.futures
import os
import socket
import threading

import gpumem
import pytest
from rig import values


@pytest.fixture
def background():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield pool.submit


def publish(owner, name, value, config=b""):
    """A model of the tensors x and y, which both hold value."""
    return owner("publish_model", name, config, count=value)


def test_a_model_is_chosen_by_name(owner):
    publish(owner, "a", 1)
    assert values(gpumem.attach(owner.path)["x"]) == [1]
    generation = publish(owner, "b", 2, config=b"\xef\xbb\xbf{\xff}\r\n")
    b = gpumem.attach(owner.path, model="b")
    assert (values(b["x"]), b.generation, b.config) == ([2], generation, b"\xef\xbb\xbf{\xff}\r\n")
    assert (b.metadata, b.published()) == ({"format": "pt", "value": "2"}, ["x", "y"])
    assert gpumem.attach(owner.path, model="a").config is None
    with pytest.raises(gpumem.NotFoundError, match='"a", "b"; name one'):
        gpumem.attach(owner.path)
    with pytest.raises(gpumem.NotFoundError, match=r'"c\\x1b" is not published'):
        gpumem.attach(owner.path, model="c\x1b")


def test_an_attachment_never_holds_two_generations(owner):
    publish(owner, "a", 1, config=b"old")
    shared = gpumem.attach(owner.path, model="a")
    old = shared["y"]
    generation = publish(owner, "a", 2)
    shared.take(["x"])
    assert (list(shared), values(shared["x"]), values(old)) == (["x"], [2], [1])
    assert (shared.generation, shared.config, shared.metadata["value"]) == (generation, None, "2")
    shared.take(["y"])
    assert list(shared) == ["x", "y"]


def test_a_loop_over_an_attachment_stays_in_its_generation(owner):
    publish(owner, "a", 1)
    shared = gpumem.attach(owner.path, model="a")
    items, tensors = iter(shared.items()), iter(shared.values())
    seen = [next(items)[1], next(tensors)]
    publish(owner, "a", 2)
    shared.take()
    assert [values(tensor) for tensor in (*seen, next(items)[1], next(tensors))] == [[1]] * 4


def test_waiting_for_a_generation_leaves_the_connection_free(owner, background):
    publish(owner, "a", 1)
    shared = gpumem.attach(owner.path, model="a")
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(TimeoutError, match="no generation above"):
        shared.wait_for_newer(0.01)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    waiting = background(shared.wait_for_newer, 20)
    shared.release("x")
    owner.reaches(leases=1)
    assert shared.published() == ["x", "y"]
    assert not waiting.done()
    assert publish(owner, "a", 2) == waiting.result() == shared.wait_for_newer(0)


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        (lambda owner, _: owner("withdraw_model", "a"), gpumem.NotFoundError, "not published"),
        (lambda owner, _: owner.kill(), gpumem.PeerGoneError, "has ended"),
        (lambda _, shared: shared.close(), gpumem.Error, "is closed"),
    ],
)
def test_what_ends_a_wait(mortal_owner, background, ending, error, words):
    publish(mortal_owner, "a", 1)
    shared = gpumem.attach(mortal_owner.path, model="a")
    x, waiting = shared["x"], background(shared.wait_for_newer, 20)
    mortal_owner.stays(leases=2)
    ending(mortal_owner, shared)
    with pytest.raises(error, match=words):
        waiting.result()
    assert values(x) == [1]


def test_single_tensors_have_no_generation(owner):
    owner.publish("x", [1])
    shared = gpumem.attach(owner.path)
    assert (shared.generation, shared.config, shared.metadata) == (0, None, {"format": "pt"})
    with pytest.raises(gpumem.Error, match="only a model has generations"):
        shared.wait_for_newer()


@pytest.mark.parametrize("stale", [False, True])
def test_waiting_for_the_owner_to_start(owner, stale):
    owner("close")
    if stale:
        socket.create_server(owner.path, family=socket.AF_UNIX).close()
    with pytest.raises(OSError, match="owner is serving"):
        gpumem.attach(owner.path, wait=0.02)
    starter = threading.Timer(0.05, owner.listen)
    starter.start()
    try:
        assert gpumem.attach(owner.path, wait=20).metadata == {"format": "pt"}
    finally:
        starter.join()


@pytest.mark.parametrize("arguments", [{"wait": -1}, {"wait": True}, {"wait": float("nan")}, {"model": 1}])
def test_bad_arguments(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        gpumem.attach("unused", **arguments)
