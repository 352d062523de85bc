"""Which Pythons and systems a release has wheels for, and which machines are offered a list of releases."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

from gpumatrix.advice.explain.setup import INTEL_MACOS, MACOS
from gpumatrix.files import read_data
from gpumatrix.model.target import LINUX, LINUX_ARM, WINDOWS
from gpumatrix.verdicts.versions import numbers

SYSTEM_NAMES = {
    LINUX: "Linux",
    LINUX_ARM: "Linux on Arm",
    WINDOWS: "Windows",
    MACOS: "Apple silicon",
    INTEL_MACOS: "Intel Macs",
}
# An old pip does not know the tags of later glibcs, so it counts as an old glibc.
_OLD_GLIBCS = ("2.5", "2.12", "2.17", "2.27")
_SELDOM_USED = ("3.3", "3.4")


class Machine(NamedTuple):
    system: str
    python: str
    glibc: str = ""  # empty: new enough for every wheel


class Release(NamedTuple):
    version: str
    glibc: str
    pythons: dict[str, list[str]]  # for each system, oldest first; empty if its wheels are not bound to one

    def runs_on(self, machine: Machine) -> bool:
        if machine.glibc and numbers(machine.glibc) < numbers(self.glibc):
            return False
        return machine.python in self.pythons.get(machine.system, ())


@cache
def releases_of(package: str) -> list[Release]:
    """Oldest first. Empty for a package that the table lacks."""
    releases = []
    for entry in _table().get(package, ()):
        pythons = {system: each.split() for system, each in entry["pythons"].items()}
        releases += [Release(version, entry["glibc"], pythons) for version in entry["releases"]]
    return sorted(releases, key=lambda release: numbers(release.version))


@cache
def _table() -> dict[str, list[dict[str, Any]]]:
    return read_data("wheel_pythons.toml")


def pythons_of(releases: list[Release], systems: list[str]) -> list[str]:
    """Those that any of these releases has a wheel for on any of these systems, oldest first."""
    pythons: set[str] = set()
    for release, system in product(releases, systems):
        pythons.update(release.pythons.get(system, ()))
    return sorted(pythons, key=numbers)


def machines_offered(releases: list[Release], offered: list[str], wanted: Release) -> list[Machine]:
    """pip lists only the releases that have a wheel for its machine, so the list's ends tell which it is.

    The log may be old, so no release counts that is later than both the list and the wanted one.
    """
    latest = max(numbers(offered[-1]), numbers(wanted.version))
    known = [release for release in releases if release.pythons and numbers(release.version) <= latest]
    # Some releases have been removed from the index since.
    listed = [release for release in known if release.version in offered]
    if not listed:
        return []
    both_ends: list[Machine] = []
    last_only: list[Machine] = []
    pythons = [each for each in pythons_of(known, list(SYSTEM_NAMES)) if each not in _SELDOM_USED]
    for system, python in product(SYSTEM_NAMES, pythons):
        for glibc in ("", *_OLD_GLIBCS) if system == LINUX else ("",):
            machine = Machine(system, python, glibc)
            seen = [release for release in known if release.runs_on(machine)]
            if seen and seen[-1] == listed[-1] and wanted not in seen:
                fitting = both_ends if seen[0] == listed[0] else last_only
                fitting.append(machine)
                break
    # People shorten a long list, and its end alone tells why a later release is missing.
    return both_ends or (last_only if numbers(wanted.version) > numbers(offered[-1]) else [])
