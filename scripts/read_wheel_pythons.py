"""Read which Pythons and systems each release has wheels for, into data/wheel_pythons.toml.

    python scripts/read_wheel_pythons.py

Only the names of the files are read.
"""

import json
import re
from collections import defaultdict

from gpumatrix.files import DATA, write_whole
from gpumatrix.locks.index import release_files
from gpumatrix.verdicts.versions import numbers, parsed

HEADER = """\
# Written by scripts/read_wheel_pythons.py from the names of the wheels on PyPI. Each entry has the releases
# with the same wheels, the Pythons for each system, and the oldest glibc that those for Linux x86-64 accept.
# An entry without Pythons has wheels that are not bound to one.
"""
# These have no source archive, or none that builds unaided, so an installer finds their wheels or nothing.
DISTRIBUTIONS = [
    "torch",
    "torchvision",
    "torchaudio",
    "torchtext",
    "triton",
    "tensorflow",
    "tensorflow-gpu",
    "tensorflow-addons",
    "tensorflow-text",
    "jaxlib",
    "onnxruntime",
    "onnxruntime-gpu",
]
SYSTEMS = {
    "linux-x86_64": r"linux\w*_x86_64",
    "linux-aarch64": r"linux\w*_aarch64",
    "windows-x86_64": r"win_amd64",
    "macos-x86_64": r"macosx\w*_(x86_64|intel|universal2)",
    "macos-aarch64": r"macosx\w*_(arm64|universal2)",
}
OLD_MANYLINUX = {"1": "5", "2010": "12", "2014": "17"}


def read(name: str) -> list[dict]:
    pythons = defaultdict(lambda: defaultdict(set))
    glibcs = defaultdict(list)
    unbound = set()
    for file in release_files(name):
        version = parsed(file.version)
        if not file.filename.endswith(".whl") or version is None or version.is_prerelease:
            continue
        *_, python, abi, platform = file.filename.removesuffix(".whl").split("-")
        tag = re.fullmatch(r"cp(\d)(\d+)", python)
        if python.startswith("pp"):
            continue
        if tag is None or abi == "abi3":
            unbound.add(version)
            continue
        for system, mark in SYSTEMS.items():
            if re.search(mark, platform):
                pythons[version][system].add(f"{tag[1]}.{tag[2]}")
        for old, minor in re.findall(r"manylinux(?:(\d+)|_2_(\d+))_x86_64", platform):
            glibcs[version].append(int(minor or OLD_MANYLINUX[old]))
    entries = {}
    for version in sorted(pythons.keys() | unbound):
        wheels = {system: " ".join(sorted(each, key=numbers)) for system, each in pythons[version].items()}
        if version in unbound:
            wheels = {}
        glibc = f"2.{min(glibcs[version], default=5)}"
        entry = {"releases": [], "glibc": glibc, "pythons": dict(sorted(wheels.items()))}
        entries.setdefault(json.dumps(entry), entry)["releases"].append(str(version))
    return list(entries.values())


def main() -> None:
    lines = []
    for name in DISTRIBUTIONS:
        lines.append(f"{name} = [")
        for entry in read(name):
            pythons = ", ".join(f'{system} = "{each}"' for system, each in entry["pythons"].items())
            releases, glibc = json.dumps(entry["releases"]), entry["glibc"]
            lines.append(f'  {{ releases = {releases}, glibc = "{glibc}", pythons = {{ {pythons} }} }},')
        lines.append("]")
    write_whole(DATA / "wheel_pythons.toml", HEADER + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
