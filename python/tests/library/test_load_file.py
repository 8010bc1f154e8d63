import hashlib
import warnings

import gpumem
import pytest
import safetensors.torch
import torch
from gpumem import _torch_load
from gpumem.torch import load_file
from interrupts import expect_ctrl_c_to_end
from models import BAD, CASES, DEVICE, EXPECTED, GOOD, write, write_rows

TARGETS = ["cpu"] if DEVICE == "host" else ["cpu", DEVICE]
on_gpu = pytest.mark.skipif(DEVICE == "host", reason="needs CUDA")


def bytes_of(tensor):
    return tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes() if tensor.numel() else b""


def described(tensors):
    return {name: (t.dtype, t.shape, t.device, t.is_contiguous(), bytes_of(t)) for name, t in tensors.items()}


@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize("case", GOOD)
def test_agrees_with_safetensors(case, device):
    path, ours, theirs = CASES / case, {}, {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        whole = load_file(path, device)
        files = sorted(path.glob("*.safetensors")) or [path]
        for file in files:
            ours |= load_file(file, device)
    digests = {name: hashlib.sha256(bytes_of(tensor)).hexdigest() for name, tensor in whole.items()}
    assert digests == {name: tensor["sha256"] for name, tensor in EXPECTED[case].items()}
    for file in files:
        theirs |= safetensors.torch.load_file(file, device)
    assert described(whole) == described(ours) == described(theirs)


@pytest.mark.parametrize("device", TARGETS)
def test_types_that_the_cases_lack(tmp_path, device):
    tensors = {"a": ("F8_E4M3FNUZ", [2], b"12"), "b": ("F8_E5M2FNUZ", [1, 2], b"34"), "c": ("F4", [3, 2], b"567")}
    loaded = load_file(write(tmp_path / "x.safetensors", tensors), torch.device(device))
    assert [(tensor.dtype, tensor.shape, bytes_of(tensor)) for tensor in loaded.values()] == [
        (torch.float8_e4m3fnuz, (2,), b"12"),
        (torch.float8_e5m2fnuz, (1, 2), b"34"),
        (torch.float4_e2m1fn_x2, (3, 1), b"567"),
    ]
    assert load_file(write(tmp_path / "none.safetensors", {}), device) == {}


@pytest.mark.parametrize("device", TARGETS)
def test_batches(tmp_path, monkeypatch, device):
    monkeypatch.setattr(_torch_load, "_FIRST_BATCH_BYTES", 5000)
    path, call, counts = write_rows(tmp_path / "x.safetensors", 50, 4001), _torch_load.call, []
    monkeypatch.setattr(_torch_load, "call", lambda *arguments: (counts.append(arguments[-2]), call(*arguments)))
    assert described(load_file(path, device)) == described(safetensors.torch.load_file(path, device))
    assert counts == [2, 3, 5, 10, 20, 10]

    def fail_once(*arguments):
        if arguments[-2] == 20:
            raise gpumem.Error("planted")

    monkeypatch.setattr(_torch_load, "call", fail_once)
    with pytest.raises(gpumem.Error, match="planted"):
        load_file(path, device)


@pytest.mark.parametrize("device", TARGETS)
def test_ctrl_c_ends_a_load(tmp_path, device):
    expect_ctrl_c_to_end(lambda url: load_file(url, device), tmp_path, in_headers=False)


def test_a_folder_that_is_only_part_of_a_model_gets_a_warning(tmp_path):
    write_rows(tmp_path / "adapter_model.safetensors", 1, 1)
    with pytest.warns(UserWarning, match="adapter") as caught:
        load_file(tmp_path)
    assert caught[0].filename == __file__


def test_the_host_device_is_the_cpu():
    assert load_file(CASES / "metadata.safetensors", "host")["w"].device == torch.device("cpu")


@pytest.mark.parametrize("options", [{"device": None}, {"backend": "mmap"}, {"backend": "pread"}])
def test_takes_the_arguments_of_safetensors(options):
    path = CASES / "metadata.safetensors"
    assert described(load_file(path, **options)) == described(safetensors.torch.load_file(path))


@pytest.mark.parametrize("device", ["cpu:0", torch.device("cpu", 0)])
def test_a_cpu_with_a_number(device):
    path = CASES / "metadata.safetensors"
    assert (load_file(path, device)["w"].device.type, gpumem.load(path, device).device) == ("cpu", "host")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_is_told_what_to_do():
    path = CASES / "metadata.safetensors"
    load_file(path)
    paths = torch.utils.data.DataLoader(
        [path], batch_size=None, collate_fn=load_file, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    with pytest.raises(gpumem.Error, match=r'multiprocessing_context="spawn".*safetensors'):
        list(paths)


def test_bad_input(tmp_path):
    for case in BAD:
        with pytest.raises(gpumem.Error, match=case):
            load_file(CASES / case)
    with pytest.raises(FileNotFoundError, match="absent"):
        load_file(tmp_path / "absent")
    with pytest.raises(ValueError, match="'meta'"):
        load_file(CASES / "sharded", "meta")
    with pytest.raises(ValueError, match="backend is 'read'"):
        load_file(CASES / "sharded", backend="read")
    with pytest.raises(gpumem.Error, match=r"'x' is float6_e2m3fn, which PyTorch .* lacks"):
        load_file(write(tmp_path / "six.safetensors", {"x": ("F6_E2M3", [4], b"123")}))
    with pytest.raises(gpumem.Error, match=r"even last dimension .* 'x' has \(2, 3\)"):
        load_file(write(tmp_path / "odd.safetensors", {"x": ("F4", [2, 3], b"123")}))


@on_gpu
def test_other_names_of_a_gpu():
    with torch.cuda.device(DEVICE):
        for device in (int(DEVICE[5:]), "cuda", torch.device("cuda")):
            assert str(load_file(CASES / "metadata.safetensors", device)["w"].device) == DEVICE


@on_gpu
def test_waits_for_earlier_work_on_the_memory(tmp_path):
    path = write_rows(tmp_path / "x.safetensors", 1, 4 << 20)
    with torch.cuda.device(DEVICE), torch.cuda.stream(torch.cuda.Stream()):
        earlier = load_file(path, DEVICE)["1"].fill_(8)
        address = earlier.data_ptr()
        torch.cuda._sleep(200_000_000)
        earlier.fill_(9)
        del earlier
        loaded = load_file(path, DEVICE)["1"]
        assert (loaded.data_ptr(), loaded.min().item(), loaded.max().item()) == (address, 1, 1)
