import pytest
from gpumem._limits import limit_of


@pytest.mark.parametrize(
    ("limit", "size"),
    [
        (None, 0),
        (4096, 4096),
        ("4096", 4096),
        ("7 Bytes", 7),
        ("1k", 1024),
        ("1KB", 1000),
        ("1.5GiB", 3 << 29),
        (" 8 mi ", 8 << 20),
        ("2\N{NO-BREAK SPACE}T", 2 << 40),
        (".3k", 308),
        ("7EiB", 7 << 60),
    ],
)
def test_a_limit(limit, size):
    assert limit_of(limit) == size


@pytest.mark.parametrize("text", ["", "GiB", "1.5", "1.GiB", "-1", "1e3", "8 gigs", "50%", "1iB", "9" * 31])
def test_no_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        limit_of(text)


@pytest.mark.parametrize("limit", [0, "0", -1, 1 << 63, "8EiB"])
def test_out_of_range(limit):
    with pytest.raises(ValueError, match="over 0 and under 8 EiB"):
        limit_of(limit)


@pytest.mark.parametrize("limit", [True, 1.5, b"1"])
def test_another_type(limit):
    with pytest.raises(TypeError, match="whole number of bytes"):
        limit_of(limit)
