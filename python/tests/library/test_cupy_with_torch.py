"""CuPy and PyTorch under one limit. This needs a GPU."""

import subprocess
import sys
import textwrap


def test_shares_a_limit_with_pytorch():
    script = """
        import torch, cupy, gpumem
        gpumem.torch.install(limit="256MiB")
        gpumem.cupy.install()
        size = 160 << 20
        tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        try:
            cupy.empty(size, "u1")
        except cupy.cuda.memory.OutOfMemoryError:
            print("CuPy is refused")
        del tensor
        array = cupy.empty(size, "u1")
        array.fill(5)
        try:
            torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print("PyTorch is refused")
        print(array[-1:].get()[0])
        del array
        print(torch.ones(size, dtype=torch.uint8, device="cuda")[-1].item())
    """
    # The first install compiles, which is slow and may print.
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=200)
    assert done.stdout == "CuPy is refused\nPyTorch is refused\n5\n1\n", done.stderr
