#!/usr/bin/env python3
"""Run what scripts/gpu-bundle packed, on a machine without Go.

usage: run test [PKG-REGEXP] [-p JOBS] [flags of go test, such as -run X -v -timeout 5m]
       run sanitize          the library's kernels under compute-sanitizer
       run bench [ARGS]      the benchmarks
       run gpumem ARGS       the command line; an example runs by its name too
       run record FOLDER     record traces of further PyTorch workloads

$GPUMEM_DEVICE defaults to cuda:0. Tests find the programs on $PATH and in $GPUMEM_BIN, the Python package
on $PYTHONPATH and the C library in $GPUMEM_LIBRARY; so do the benchmarks. Tests fail where Python lacks what they
need, unless $GPUMEM_REQUIRE_PYTHON is set to nothing.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

# `go test` takes these without the "test." that a test binary wants.
GO_TEST_FLAG = re.compile(
    r"--?(bench|benchmem|benchtime|count|cpu|cpuprofile|failfast|fullpath|list|memprofile|parallel|run|short|shuffle"
    r"|skip|timeout|v)(=.*)?",
    re.DOTALL,
)
SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
GRACE_SECONDS = 15  # for a test binary to print its stacks and exit after its own timeout
KERNELS = "internal/kernels"
SANITIZE_SECONDS = 30  # for each run under compute-sanitizer


@dataclass
class Outcome:
    package: str
    passed: bool
    seconds: float
    output: str

    def summary(self) -> str:
        culprits = re.findall(r"^--- FAIL: (\S+)", self.output, re.MULTILINE)
        culprits += re.findall(r"^(?:panic|fatal error|killed): .*", self.output, re.MULTILINE)[:1]
        note = " [no tests to run]" if "no tests to run" in self.output else ""
        if not self.passed:
            note = " " + ", ".join(culprits)[:300]
        return f"{'ok  ' if self.passed else 'FAIL'} {self.package} {self.seconds:.1f}s{note}"


def unpack(archive: Path) -> Path:
    """Unpack into the user's cache, once, replacing what an earlier bundle in the same place left there."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpumem-bundle"
    cache.mkdir(parents=True, exist_ok=True)
    root = cache / hashlib.sha256(bytes(archive)).hexdigest()[:12]
    stamp = root / hashlib.sha256(archive.read_bytes()).hexdigest()
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            shutil.rmtree(root, ignore_errors=True)
            with tarfile.open(archive, "r:xz") as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                tar.extractall(root)
            stamp.touch()
    return root


def take_option(flags: list[str], name: str, default: str) -> str:
    """Remove `NAME VALUE` or `NAME=VALUE` from flags and return the value."""
    for i, flag in enumerate(flags):
        if flag.startswith(name + "="):
            return flags.pop(i).removeprefix(name + "=")
        if flag == name:
            del flags[i]
            return flags.pop(i) if i < len(flags) else ""
    return default


def parse_duration(text: str) -> float:
    part = r"(\d+(?:\.\d+)?)(ms|s|m|h)"
    if not re.fullmatch(f"0|({part})+", text):
        sys.exit(f"run: -timeout is {text!r}; give a duration such as 90s or 5m, or 0 for none")
    return sum(float(number) * SECONDS[unit] for number, unit in re.findall(part, text))


def test_package(root: Path, package: str, flags: list[str], timeout: float, under: Sequence[str] = ()) -> Outcome:
    start = time.monotonic()
    binary = str(root / "tests" / package / "test")
    # A file rather than a pipe, which a test's stray child could hold open for ever.
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            [*under, binary, "-test.paniconexit0", f"-test.timeout={timeout:f}s", *flags],
            cwd=root / "src" / package,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        note = ""
        try:
            child.wait(timeout + GRACE_SECONDS if timeout else None)
        except subprocess.TimeoutExpired:
            note = "\nkilled: still running after its timeout\n"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read().decode(errors="replace") + note
    return Outcome(package, child.returncode == 0, time.monotonic() - start, output)


def find_packages(root: Path, pattern: str) -> list[str]:
    tests = root / "tests"
    packages = sorted(str(path.parent.relative_to(tests)) for path in tests.rglob("test") if path.is_file())
    try:
        chosen = list(filter(re.compile(pattern).search, packages))
    except re.error as error:
        sys.exit(f"run: {pattern!r} is not a regular expression: {error}")
    if not chosen:
        sys.exit(f"run: no package matches {pattern!r}; this bundle has: {' '.join(packages) or 'none'}")
    return chosen


def test(root: Path, args: list[str]) -> int:
    packages = find_packages(root, args.pop(0) if args and not args[0].startswith("-") else "")
    flags = ["-test." + arg.lstrip("-") if GO_TEST_FLAG.fullmatch(arg) else arg for arg in args]
    timeout = parse_duration(take_option(flags, "-test.timeout", "120s"))
    jobs = take_option(flags, "-p", "4")
    if not jobs.isdecimal() or int(jobs) < 1:
        sys.exit(f"run: -p is {jobs!r}; give the number of packages to test at once")
    verbose = any(re.match(r"-test\.(v|bench|list)\b", flag) for flag in flags)

    with ThreadPoolExecutor(int(jobs)) as pool:
        futures = [pool.submit(test_package, root, package, flags, timeout) for package in packages]
        for future in as_completed(futures):
            outcome = future.result()
            if verbose or not outcome.passed:
                print(f"==== {outcome.package}\n{outcome.output.rstrip()}")
            print(outcome.summary(), flush=True)

    failures = [future.result() for future in futures if not future.result().passed]
    print(f"\n{len(packages) - len(failures)} of {len(packages)} packages passed on {os.environ['GPUMEM_DEVICE']}")
    for outcome in failures:
        print(outcome.summary())
    return 1 if failures else 0


@dataclass
class Inspection:
    tool: str
    tests: str
    planted: str = ""  # for a control, the report that the tool must make

    def run(self, root: Path, sanitizer: str) -> Outcome:
        # Failing API calls are no news: the library probes for features. Padding keeps neighbours out of reach.
        options = ["--report-api-errors", "no", "--padding", "256"] if self.tool == "memcheck" else []
        under = [sanitizer, "--tool", self.tool, "--error-exitcode", "9", "--print-limit", "5", *options]
        outcome = test_package(root, KERNELS, ["-test.v", f"-test.run=^Test({self.tests})$"], SANITIZE_SECONDS, under)
        if self.planted:
            passed = not outcome.passed and self.planted in outcome.output
        else:
            ran = all(f"--- PASS: Test{name} " in outcome.output for name in self.tests.split("|"))
            passed = outcome.passed and ran and "SUMMARY: 0 " in outcome.output
        subject = "the bounds tests" if self.tests == BOUNDS else self.tests
        label = f"{self.tool} {'sees' if self.planted else 'on'} {subject}"
        return Outcome(label, passed, outcome.seconds, outcome.output)


# These tests launch one kernel at a time and wait for it, so the tool's serialising cannot deadlock them.
BOUNDS = "|".join(
    f"BoundsOf{kernel}"
    for kernel in ["CopyBatch", "CopyRows", "Convert", "Sums", "Spread", "Norm", "Barrier", "Failure", "Signals"]
)
# They all run at once, and the tool has ports for 10.
INSPECTIONS = [
    Inspection("memcheck", "PlantedOverrun", planted="Invalid __global__ write"),
    Inspection("initcheck", "PlantedReadOfUnwrittenBytes", planted="Uninitialized __global__ memory read"),
    Inspection("memcheck", "CopyBatch"),
    *(Inspection(tool, BOUNDS) for tool in ["memcheck", "initcheck", "racecheck", "synccheck"]),
]


def sanitize(root: Path) -> int:
    find_packages(root, f"^{KERNELS}$")
    if not os.environ["GPUMEM_DEVICE"].startswith("cuda"):
        sys.exit(f"run: sanitize needs a GPU, and $GPUMEM_DEVICE is {os.environ['GPUMEM_DEVICE']!r}")
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not sanitizer:
        sys.exit(f"run: compute-sanitizer is neither on $PATH nor in {toolkit}; it comes with the CUDA toolkit")
    os.environ["GPUMEM_TEST_PLANT"] = "1"
    with ThreadPoolExecutor(len(INSPECTIONS)) as pool:
        outcomes = list(pool.map(lambda inspection: inspection.run(root, sanitizer), INSPECTIONS))
    for outcome in outcomes:
        verdict = "ok  " if outcome.passed else "FAIL"
        print(
            f"{verdict} {outcome.package} {outcome.seconds:.1f}s", *re.findall(r"\w+ SUMMARY: .*", outcome.output)[:1]
        )
        if not outcome.passed:
            news = re.sub(r"(?m)^(=== RUN| +--- PASS|=+ +Host Frame|=+ +in /).*\n", "", outcome.output)
            print(textwrap.indent(news[:2500], "    "))
    failures = sum(not outcome.passed for outcome in outcomes)
    print(f"\n{len(INSPECTIONS) - failures} of {len(INSPECTIONS)} passed; the NVSwitch instructions are not covered")
    return 1 if failures else 0


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    command, *args = sys.argv[1:]
    archive = Path(__file__).resolve().with_name("bundle.tar.xz")
    try:
        root = unpack(archive)
    except (OSError, EOFError, tarfile.TarError) as error:
        sys.exit(f"run: cannot unpack {archive}: {error}")
    programs = root / "bin"
    os.environ["GPUMEM_DEVICE"] = os.environ.get("GPUMEM_DEVICE") or "cuda:0"
    os.environ["GPUMEM_BIN"] = str(programs)
    os.environ["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root / "src/python/src"), os.getenv("PYTHONPATH")]))
    os.environ["GPUMEM_LIBRARY"] = str(root / "lib/libgpumem.so")
    os.environ.setdefault("GPUMEM_REQUIRE_PYTHON", "1")
    if command == "test":
        return test(root, args)
    if command == "sanitize":
        return sanitize(root)
    if command == "record":
        os.execv(sys.executable, [sys.executable, str(root / "src/bench/record.py"), *args])
    names = sorted(path.name for path in programs.iterdir())
    if command not in names:
        sys.exit(f"run: no command named {command!r}; choose from test, sanitize, record, {', '.join(names)}")
    os.execv(programs / command, [command, *args])


if __name__ == "__main__":
    sys.exit(main())
