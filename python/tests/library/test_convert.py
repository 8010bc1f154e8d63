"""load's dtype against PyTorch's Tensor.to on the same device."""

import gpumem
import numpy as np
import pytest
import torch
from models import DEVICE, write

TORCH_DEVICE = "cpu" if DEVICE == "host" else DEVICE
STORED = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def values_of(stored):
    """Every 16-bit value. For float32, every upper half with each lower half at or beside a tie, and random ones."""
    halves = np.arange(1 << 16, dtype="u4")
    if stored != "F32":
        return halves.astype("u2")
    lower = (np.arange(0, 1 << 16, 1 << 12)[:, None] + [-1, 0, 1]).astype("u2").ravel()
    random = np.random.default_rng(1).integers(1 << 32, size=1 << 20, dtype="u4")
    return np.concatenate([(halves[:, None] << 16 | lower).ravel(), random])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    values = {stored: values_of(stored) for stored in STORED}
    tensors = {stored: (stored, [len(bits)], bits.tobytes()) for stored, bits in values.items()}
    return write(tmp_path_factory.mktemp("convert") / "w.safetensors", {"ids": ("I16", [1], b"\x01\x02"), **tensors})


def bits_of(tensor):
    return tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.int16)


@pytest.mark.parametrize("dtype", STORED.values())
def test_bits_equal_pytorchs(path, dtype):
    weights = gpumem.load(path, dtype=dtype)
    assert torch.from_dlpack(weights["ids"]).tolist() == [0x201]
    # A NaN's bits differ between PyTorch's own paths on the CPU, and on older GPUs.
    same_nans = DEVICE != "host" and torch.cuda.get_device_capability(DEVICE) >= (8, 0)
    for name, stored in STORED.items():
        source = torch.from_numpy(values_of(name)).view(stored).to(TORCH_DEVICE)
        got, want = torch.from_dlpack(weights[name]), source.to(dtype)
        assert (got.dtype, got.shape, weights[name].nbytes) == (dtype, want.shape, want.nbytes)
        wrong = bits_of(got) != bits_of(want)
        if not same_nans:
            wrong &= ~(got.isnan() & want.isnan())
        examples = [[hex(bits) for bits in bits_of(each)[wrong][:4].tolist()] for each in (source, got, want)]
        assert not wrong.any(), f"{int(wrong.sum())} of {name} differ; the source, ours and PyTorch's: {examples}"


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16")])
def test_other_spellings_of_a_type(path, dtype):
    assert gpumem.load(path, names="BF16", dtype=dtype)["BF16"].dtype == "float16"


@pytest.mark.parametrize("dtype", [torch.int8, "auto", 16])
def test_other_types_are_refused(path, dtype):
    with pytest.raises(ValueError, match="use float32, float16 or bfloat16"):
        gpumem.load(path, dtype=dtype)
