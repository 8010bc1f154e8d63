"""Make a platform's wheel beside the pure one. The same inputs give the same bytes.

usage: platform_wheel.py PURE-WHEEL LIBRARY PLATFORM-TAG FOLDER-OF-LICENCES
"""

import base64
import csv
import hashlib
import io
import sys
import zipfile
from pathlib import Path


def add_library(pure: Path, library: Path, platform: str, licences: Path | None = None) -> Path:
    with zipfile.ZipFile(pure) as source:
        files = {name: source.read(name) for name in source.namelist()}
        time = max(entry.date_time for entry in source.infolist())
    info = next(name for name in files if name.endswith(".dist-info/RECORD")).removesuffix("/RECORD")
    del files[f"{info}/RECORD"]

    files["gpumem/libgpumem.so"] = library.read_bytes()
    if licences:
        for file in filter(Path.is_file, licences.rglob("*")):
            files[f"{info}/licenses/{file.relative_to(licences)}"] = file.read_bytes()
    description = files[f"{info}/WHEEL"].decode().replace("Root-Is-Purelib: true", "Root-Is-Purelib: false")
    files[f"{info}/WHEEL"] = description.replace("py3-none-any", f"py3-none-{platform}").encode()
    files = {name: files[name] for name in sorted(files, key=lambda name: (name.startswith(info), name))}
    files[f"{info}/RECORD"] = _record(files, f"{info}/RECORD")

    wheel = pure.with_name(pure.name.replace("-any.whl", f"-{platform}.whl"))
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name, time)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel


def _record(files: dict[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.writerow([name, f"sha256={digest}", len(data)])
    rows.writerow([own_name, "", ""])
    return text.getvalue().encode()


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    add_library(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
