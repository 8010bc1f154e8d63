import ctypes
import os
import pickle

import gpumem
import numpy as np
import pytest
from rig import consume, delete, driver, eventually, values


def test_gives_a_mapping(owner):
    arrays = {"matrix": np.arange(6, dtype="f4").reshape(2, 3), "scalar": np.int64(7), "é\n": np.zeros((2, 0), "u1")}
    for name, array in arrays.items():
        owner.publish(name, array)
    with gpumem.attach(owner.path) as shared:
        assert (list(shared), shared.device, shared.metadata) == (list(arrays), owner.device, {"format": "pt"})
        for name, array in arrays.items():
            tensor = shared[name]
            assert (tensor.dtype, tensor.shape, tensor.nbytes) == (array.dtype.name, array.shape, array.nbytes)
            assert values(tensor) == array.tolist()
        assert "other" not in shared
        with pytest.raises(KeyError, match="'other' has not been taken: take"):
            shared["other"]
        with pytest.raises(TypeError, match="attach in the other process"):
            pickle.dumps(tensor)
    with pytest.raises(gpumem.Error, match="closed"):
        shared.take()
    with pytest.raises(KeyError, match="closed"):
        shared["matrix"]


def test_released_names_remain():
    released = {
        gpumem: "attach defer_releases Attachment Channel Tensor Error NotFoundError PeerGoneError "
        "load set_limit serve_page Weights BusyError OutOfMemoryError GroupFailedError",
        gpumem.Attachment: "published take wait_for_newer release open_channel close items values",
        gpumem.Channel: "wait signal check close",
        gpumem.Tensor: "device as_bytes",
    }
    for holder, names in released.items():
        assert {name for name in vars(holder) if not name.startswith("_")} == set(names.split())
    assert {getattr(gpumem, name).__module__ for name in gpumem.__all__ if name.endswith("Error")} == {"gpumem"}


def test_knows_every_type_of_the_owners(owner):
    types = owner("types")
    for name, bits in types.items():
        owner("publish", name, bytes(bits), dtype=name, shape=[2, 4])
    described = set()
    for name, tensor in gpumem.attach(owner.path).items():
        managed = consume(tensor)
        assert (managed.tensor.bits, managed.tensor.lanes) == (types[name], 1)
        described.add((managed.tensor.code, managed.tensor.bits))
        delete(managed)
        assert values(tensor.as_bytes()) == [0] * types[name]
        if name in np.sctypeDict:
            interface = tensor.__cuda_array_interface__ if owner.on_gpu else tensor.__array_interface__
            assert np.from_dlpack(tensor, device="cpu").dtype == np.dtype(interface["typestr"]) == np.dtype(name)
    assert len(described) == len(types)


def test_names_come_and_go(owner):
    owner.publish("a", [1])
    owner.publish("b", [2])
    shared = gpumem.attach(owner.path, ["a"])
    assert (list(shared), shared.published()) == (["a"], ["a", "b"])
    with pytest.raises(gpumem.NotFoundError, match="missing"):
        shared.take(["b", "missing"])
    owner.reaches(leases=1)

    first = shared["a"]
    owner("withdraw", "a")
    owner.publish("a", [3])
    assert values(shared.take("a")["a"]) == values(shared["a"]) == [3]
    assert values(first) == [1]
    del first
    shared.release("a")
    owner.reaches(leases=0, clients=1)
    assert not shared


def test_sees_the_owners_memory_itself(owner):
    owner.publish("x", [1, 2])
    tensor = gpumem.attach(owner.path)["x"]
    owner("write", "x", np.array([3, 4]).tobytes())
    assert values(tensor) == [3, 4]


def test_numpy_writes_only_where_allowed(host_owner):
    host_owner.publish("ours", [1, 2], write=True)
    host_owner.publish("theirs", [1, 2])
    shared = gpumem.attach(host_owner.path)
    np.from_dlpack(shared["ours"])[0] = 5
    np.asarray(shared["ours"])[1] = 6
    assert host_owner.read("ours", "i8") == [5, 6]
    for array in np.from_dlpack(shared["theirs"]), np.asarray(shared["theirs"]):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 5
    assert not hasattr(shared["ours"], "__cuda_array_interface__")


def test_a_tensor_outlives_close_and_the_owner(mortal_owner):
    mortal_owner.publish("kept", [1, 2])
    mortal_owner.publish("unused", [3])
    with gpumem.attach(mortal_owner.path) as shared:
        kept = shared["kept"] if mortal_owner.on_gpu else np.from_dlpack(shared["kept"])
    mortal_owner.reaches(leases=1, clients=1)
    other = gpumem.attach(mortal_owner.path, [])
    channel = other.open_channel()
    mortal_owner.kill()

    assert values(kept) == [1, 2]
    with pytest.raises(gpumem.PeerGoneError):
        other.take()
    with pytest.raises(gpumem.PeerGoneError):
        channel.wait(timeout=10)


def test_leaves_no_descriptor_or_mapping(owner):
    def usage():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), sum("memfd:" in line for line in maps)

    def visit():
        with gpumem.attach(owner.path) as shared, shared.open_channel():
            assert values(shared["x"]) == [1]
        owner.reaches(clients=0)

    owner.publish("x", [1])
    visit()
    before = usage()
    for _ in range(10):
        visit()
    eventually(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)), usage)


def test_ten_thousand_tensors_under_a_descriptor_limit(owner):
    owner("publish_rows", count=10_000)
    client = owner.run("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        import numpy as np
        shared = gpumem.attach(path)
        capsules = [tensor.__dlpack__() for tensor in shared.values()]
        right = [np.from_dlpack(shared[str(i)], device="cpu")[-1] == i for i in range(0, 10_000, 99)]
        print(len(capsules), all(right))
    """)
    assert (client.stdout, client.stderr) == ("10000 True\n", "")


def test_a_failed_mapping_loses_nothing(owner, monkeypatch):
    def refuse(*arguments):
        raise gpumem.Error("no room")

    owner.publish("x", [1])
    shared = gpumem.attach(owner.path, [])
    with monkeypatch.context() as patch, pytest.raises(gpumem.Error, match="no room"):
        patch.setattr(shared._session.device, "map", refuse)
        shared.take()
    owner.reaches(leases=0)
    assert values(shared.take()["x"]) == [1]


def test_restores_the_threads_context(gpu_owner):
    gpu_owner.publish("x", [1])
    with gpumem.attach(gpu_owner.path) as shared, shared.open_channel():
        assert values(shared["x"]) == [1]
        assert shared["x"].__cuda_array_interface__["data"][1] is True
        assert not hasattr(shared["x"], "__array_interface__")
    current = ctypes.c_void_p(1)
    assert driver("cuCtxGetCurrent", 4000, ctypes.byref(current)) == 0
    assert current.value is None


def test_a_socket_in_a_deep_folder(owner, tmp_path):
    owner.publish("x", [1])
    deep = tmp_path / ("x" * 200)
    deep.symlink_to(owner.folder.name)
    with gpumem.attach(deep / "s") as shared:
        assert list(shared) == ["x"]
