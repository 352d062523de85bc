"""Reads what an installer looked for and did not find, where it looked, and for which Python."""

import re
from typing import NamedTuple

from packaging.utils import canonicalize_name

from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.remedies.installs.wheel_pythons import SYSTEM_NAMES
from gpumatrix.advice.explain.setup import INTEL_MACOS, MACOS
from gpumatrix.advice.explain.specifiers import CLAUSE, is_specifier
from gpumatrix.advice.explain.text import dotted
from gpumatrix.model.families import TORCH
from gpumatrix.verdicts.versions import local_label, numbers, parsed, public

# As pip, uv and Poetry say it. uv may put a marker in braces after the name, and Poetry omits the `==`.
_NOT_FOUND = re.compile(
    r"(?:No matching distribution found for|satisfies the requirement|there is no version of"
    r"|installation candidates for|Distribution"
    # uv's sentence may begin with other words, and the package is the subject of "has no wheels".
    r"|Because.{0,200}?(?= [A-Za-z][\w.-]{0,60}(?:\{[^}]{0,200}\})?\S{0,100}\s+ha(?:s|ve)\s+no wheels)"
    r") [`'\"]?"
    rf"([\w.-]+)(?:\[[\w,-]+\]|\{{[^}}]*\}})?(?:=(?===))?((?:{CLAUSE},?)+| \(\d[\w.]*|)(\+[\w.]+)?"
)
_OFFERED = re.compile(r"from versions: ?([^)\n]*)(\)?)")
_TORCH_INDEX = re.compile(r"/whl/((?:nightly/)?(?:cu\d{2,3}|cpu|rocm[\d.]+))\b(?!/torch-)|torch_stable\.html")
_ONLY_INDEX = re.compile(
    r"(?:Looking in indexes: | --index-url[ =]| -i )"
    r"\S{1,200}/whl/(?:nightly/)?(?:cu\d+|cpu|rocm[\d.]+)/?(?!\S)"
)
_ANOTHER_INDEX = re.compile(r"--extra-index-url|Looking in indexes: \S{1,200},")
# pip names the Python in the wheels that it has taken so far, and people name it in passing.
_PYTHON = re.compile(
    r"(?:cached|Downloading) \S{1,200}-cp(\d)(\d\d?)-cp\d|(?<![-\w])[Pp]ython[ :=]{0,2}([23])\.(\d\d?)\b"
)
# These are source archives that cannot be installed, so pip lists them on every machine.
_STUBS = {TORCH: ("0.1.2", "0.1.2.post1", "0.1.2.post2"), "tensorflow-gpu": ("2.12.0",)}
_FLOOR = re.compile(r"(?:==|>=?|~=) ?(\d[\w.]*)")
_CEILING = re.compile(r"(==|<=?|~=) ?(\d[\w.]*)")


class Unmet(NamedTuple):
    package: str
    releases: str  # a specifier without the label, or ""
    label: str
    offered: list[str] | None  # what it found for this machine, oldest first; None if it does not say
    list_is_cut: bool  # people shorten a long list
    torch_index: str | None  # such as `cu121`, or "" for PyTorch's page of all builds; None if none is named
    searched_pypi: bool
    python: str | None
    systems: list[str]  # those that the machine may be

    @property
    def pinned(self) -> str:
        return self.releases[2:] if re.fullmatch(r"==[\w.]+", self.releases) else ""

    @property
    def title(self) -> str:
        return f"{self.package} {self.pinned}" if self.pinned else f"{self.package}{self.releases}"

    @property
    def offered_releases(self) -> list[str]:
        return list(dict.fromkeys(map(public, self.offered or ())))

    @property
    def offered_labels(self) -> set[str]:
        return set(filter(None, map(local_label, self.offered or ())))

    @property
    def on_macos(self) -> bool:
        return set(self.systems) <= {MACOS, INTEL_MACOS}

    @property
    def has_upper_bound(self) -> bool:
        return bool(_CEILING.search(self.releases))

    def wants_later(self, version: str) -> bool:
        """Whether every release that would do is later than this one."""
        floor = _FLOOR.search(self.releases)
        return bool(floor and numbers(floor[1]) > numbers(version))

    def wants_earlier(self, version: str) -> bool:
        """Whether every release that would do is earlier than this one."""
        ceiling = _CEILING.search(self.releases)
        if ceiling and ceiling[1] == "<":
            return numbers(ceiling[2]) <= numbers(version)
        return bool(ceiling and numbers(ceiling[2]) < numbers(version))


def unmet_in(failure: Failure) -> Unmet | None:
    match = _NOT_FOUND.search(failure.message)
    if match is None:
        return None
    package, releases = canonicalize_name(match[1].rstrip(".")), match[2].replace(" (", "==").rstrip(".,")
    if not is_specifier(releases):
        return None
    text = failure.surroundings
    offered, is_cut = None, False
    if listed := _OFFERED.search(failure.message) or _OFFERED.search(text):
        offered = _offered_versions(listed[1], package)
        is_cut = not listed[2]
    index = _TORCH_INDEX.search(text)
    return Unmet(
        package,
        releases,
        (match[3] or "")[1:].rstrip("."),
        offered,
        is_cut,
        torch_index=(index[1] or "") if index else None,
        searched_pypi=bool(_ANOTHER_INDEX.search(text) or not _ONLY_INDEX.search(text)),
        python=failure.setup.python or _python_in(text),
        systems=_systems(failure.setup.platform),
    )


def _offered_versions(listed: str, package: str) -> list[str]:
    versions = sorted(filter(None, map(parsed, listed.split(","))))
    finals = [version for version in versions if not version.is_prerelease]
    stubs = _STUBS.get(package, ())
    return [str(version) for version in finals or versions if str(version) not in stubs]


def _python_in(text: str) -> str | None:
    pythons = {dotted(match) for match in _PYTHON.finditer(text)}
    return pythons.pop() if len(pythons) == 1 else None


def _systems(platform: str | None) -> list[str]:
    # A Mac is taken for Apple silicon on little evidence, and that can run an x86-64 Python too.
    if platform == MACOS:
        return [MACOS, INTEL_MACOS]
    return [platform] if platform in SYSTEM_NAMES else list(SYSTEM_NAMES)
