"""Compiles the allocator in csrc against the user's PyTorch, and keeps the result."""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ._errors import Error

SOURCES = Path(__file__).with_name("csrc")
_INTERFACE = "c10/cuda/CUDACachingAllocator.h"


@dataclass(frozen=True)
class Target:
    """A build of PyTorch. The folder is its package's, and cuda a version such as "13.0"."""

    folder: Path
    version: str
    cuda: str
    cxx11_abi: bool

    def headers(self) -> Path:
        """A wheel has them in the package; conda and Linux distributions have them beside the libraries."""
        places = [self.folder / "include", (self.folder / "lib/libc10.so").resolve().parent.parent / "include"]
        for place in [*places, Path("/usr/include")]:
            if (place / _INTERFACE).exists():
                return place
        raise Error(f"PyTorch's C++ headers are not in {places[0]}; reinstall PyTorch without removing them")

    def flags(self) -> list[str]:
        return [
            *("-std=c++20", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-DNDEBUG"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(self.cxx11_abi)}",
            "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
            *_include([self.headers()]),
        ]


def _include(folders: list[Path]) -> list[str]:
    # Naming the system's own folder would put it before the C++ library's.
    return [f"-isystem{folder}" for folder in folders if folder != Path("/usr/include")]


def _cuda_candidates(target: Target) -> Iterator[list[Path]]:
    """Sets of folders that may hold CUDA's headers between them, the closest to PyTorch first."""
    packages = [target.folder.parent, *map(Path, sys.path)]
    for wheels in (folder / "nvidia" for folder in packages):
        yield [wheels / f"cu{target.cuda.partition('.')[0]}/include"]
        yield [wheels / "cuda_runtime/include", wheels / "cuda_nvcc/include"]
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), nvcc and str(Path(nvcc).resolve().parents[1])]
    for prefix in map(Path, filter(None, [sys.prefix, *toolkits, "/usr/local/cuda", "/usr"])):
        yield from ([folder] for folder in [*sorted(prefix.glob("targets/*/include")), prefix / "include"])
    # The wheels that PyTorch needs lack the crt folder, but it also needs Triton, which has a whole set.
    yield from ([folder / "triton/backends/nvidia/include"] for folder in packages)


def cuda_flags(target: Target) -> list[str]:
    """Name a whole set of CUDA's headers. One of another version will do, for the few old functions that are called."""
    needed = ("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "crt/host_config.h", "crt/host_defines.h")
    major = target.cuda.partition(".")[0]

    def is_whole(folders: list[Path]) -> bool:
        return os.path.isfile(folders[0] / "cuda.h") and all(
            any(os.path.isfile(folder / name) for folder in folders) for name in needed
        )

    def is_other_version(folders: list[Path]) -> bool:
        return not re.search(rf"#define CUDA_VERSION {major}\d\d\d\b", (folders[0] / "cuda.h").read_text("latin-1"))

    if whole := list(filter(is_whole, _cuda_candidates(target))):
        return _include(min(whole, key=is_other_version))
    wheel = "nvidia-cuda-nvcc-cu12" if major == "12" else "nvidia-cuda-crt"
    raise Error(
        f"CUDA's headers were not found; run `pip install {wheel}` or `conda install cuda-cudart-dev cuda-crt`, "
        "or set $CUDA_HOME to a CUDA toolkit"
    )


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(named[0]):
            raise Error(f"$CXX names {named[0]!r}, which was not found; name a C++20 compiler, or unset it")
        return named
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    raise Error(
        "gpumem.torch needs a C++ compiler once, to fit itself to your PyTorch; install g++, name a compiler in $CXX, "
        "or point $GPUMEM_CACHE at a cache that was filled where there is one"
    )


def _file_name(target: Target) -> str:
    """It leaves out paths and the compiler, so that a cache can be copied to a machine that has none."""
    library = target.folder / "lib/libc10_cuda.so"
    flags = [flag for flag in target.flags() if not flag.startswith("-isystem")]
    facts = (target.version, target.cuda, library.stat().st_size, flags, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(facts).encode())
    for file in [target.headers() / _INTERFACE, *sorted(SOURCES.glob("*.h")), *sorted(SOURCES.glob("*.cpp"))]:
        digest.update(file.read_bytes())
    return f"torch-{digest.hexdigest()[:24]}.so"


def _cache_folder() -> Path:
    if named := os.environ.get("GPUMEM_CACHE"):
        return Path(named).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpumem").absolute()


def _compile(target: Target, output: Path) -> None:
    # The CUDA runtime is left to be found through libc10_cuda.so, so that it is the one that PyTorch uses.
    libraries = [f"-L{target.folder / 'lib'}", "-lc10_cuda", "-lc10", "-ldl"]
    command = [*_compiler(), *cuda_flags(target), *target.flags(), "-shared", str(SOURCES / "install.cpp"), *libraries]
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=output.parent) as folder:
        unfinished = Path(folder, output.name)
        done = subprocess.run([*command, "-o", unfinished], capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise Error(
                f"gpumem.torch does not compile against PyTorch {target.version}; it needs a C++20 compiler such as "
                "g++ 11, which $CXX may name, and perhaps a newer gpumem\n"
                f"{shlex.join(command)}\n{done.stderr[:4000]}"
            )
        with unfinished.open("rb") as written:
            os.fsync(written.fileno())
        unfinished.replace(output)


@contextlib.contextmanager
def built(target: Target) -> Iterator[Path]:
    """The compiled allocator, which is there at least until the block ends. Of several processes, one compiles it."""
    output = _cache_folder() / _file_name(target)
    with contextlib.ExitStack() as stack:
        if not os.path.exists(output):
            try:
                output.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(output.with_suffix(".lock").open("a"))
            except OSError as cause:
                advice = f"gpumem.torch compiles at every start ({cause}); set $GPUMEM_CACHE to a writable folder"
                warnings.warn(advice, stacklevel=1)
                output = Path(stack.enter_context(tempfile.TemporaryDirectory()), output.name)
            else:
                with contextlib.suppress(OSError):  # Where a file system has no locks, each process compiles.
                    fcntl.flock(lock, fcntl.LOCK_EX)
            if not output.exists():
                _compile(target, output)
        yield output
