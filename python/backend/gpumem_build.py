"""The package's build back end: setuptools, and then libgpumem.so if this machine can build it."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from platform_wheel import add_library
from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (the hooks that need no change)

_MODULE = Path(__file__).resolve().parents[2]


class _CannotBuild(Exception):
    pass


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:  # type: ignore[no-redef, unused-ignore]
    """The setting library=no asks for the pure wheel."""
    pure = Path(wheel_directory, build_meta.build_wheel(wheel_directory, config_settings, metadata_directory))
    if (config_settings or {}).get("library") == "no":
        return pure.name
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libgpumem.so")
        try:
            _build_library(library)
        except _CannotBuild as cause:
            _tell(
                f"gpumem: building without libgpumem.so, because {cause}\n"
                "gpumem: attach will work; for the rest, install the wheel for your platform or set $GPUMEM_LIBRARY"
            )
            return pure.name
        # This tag promises nothing about other machines.
        wheel = add_library(pure, library, sysconfig.get_platform().replace("-", "_"))
    pure.unlink()
    return wheel.name


def _build_library(library: Path) -> None:
    if sys.platform != "linux":
        raise _CannotBuild("it needs Linux")
    if not (_MODULE / "cmd/libgpumem").is_dir():
        raise _CannotBuild("this folder is not in a clone of the repository, which has its source")
    if not shutil.which("go"):
        raise _CannotBuild("Go is not installed")
    compiler = shlex.split(_go("env", "CC"))[0]
    if not shutil.which(compiler):
        raise _CannotBuild(f"the C compiler {compiler} is not installed")
    flags = ["-buildmode=c-shared", "-buildvcs=false", "-trimpath", "-ldflags=-s -w"]
    _go("build", *flags, "-o", str(library), "./cmd/libgpumem")


def _go(*arguments: str) -> str:
    for_this_machine = os.environ | {"CGO_ENABLED": "1", "GOOS": "", "GOARCH": ""}
    done = subprocess.run(["go", *arguments], cwd=_MODULE, env=for_this_machine, capture_output=True, text=True)
    if done.returncode:
        raise _CannotBuild(f"go {arguments[0]} failed:\n{done.stderr.strip()}")
    return done.stdout


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
    if not sys.stderr.isatty():  # Without -v, pip hides the output of a build that succeeds.
        with contextlib.suppress(OSError), open(os.open("/dev/tty", os.O_WRONLY), "w") as terminal:
            print("\n" + text, file=terminal)
