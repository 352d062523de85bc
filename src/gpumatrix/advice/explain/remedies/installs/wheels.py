"""Why a release was not found, by the table of its wheels: the Python, the system or the glibc."""

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.installs.pythons import new_environment
from gpumatrix.advice.explain.remedies.installs.unmet import Unmet
from gpumatrix.advice.explain.remedies.installs.wheel_pythons import (
    SYSTEM_NAMES,
    Machine,
    Release,
    machines_offered,
    pythons_of,
    releases_of,
)
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS
from gpumatrix.advice.explain.setup import INTEL_MACOS, MACOS
from gpumatrix.model.families import TORCH
from gpumatrix.model.target import LINUX, LINUX_ARM, WINDOWS
from gpumatrix.verdicts.torch_builds import cuda_of, line_of
from gpumatrix.verdicts.versions import by_distance, numbers, satisfies

_WITH_CUDA = (LINUX, WINDOWS)
# Where any release will do, this Python has had wheels for long, and still gets them.
SETTLED_PYTHON = "3.12"
_OLD_TORCH_ON_WINDOWS = (
    "install it with the command on PyTorch's page of previous versions, or from conda's pytorch channel"
)
_ARCHIVES = {
    TORCH: "conda's pytorch channel or PyTorch's page of previous versions",
    "jaxlib": "JAX's own page of releases, which pip takes with -f",
}
_GLIBC_OF_EVERY_LINUX = (2, 17)


def from_table(unmet: Unmet, failure: Failure) -> Advice | None:
    wanted = _wanted(unmet)
    if not wanted:
        return _removed(unmet)
    machines = _machines(unmet, wanted)
    systems = list(dict.fromkeys(each.system for each in machines)) or unmet.systems
    if not pythons_of(wanted, systems):
        return _no_wheel_for_system(unmet, wanted, systems)
    if machines and all(wanted[0].runs_on(each._replace(glibc="")) for each in machines):
        return Advice(
            "Run `python -m pip install --upgrade pip`, since an old pip does not know such wheels. If "
            f"`ldd --version` shows a glibc before {wanted[0].glibc}, use a newer Linux or a "
            f"container.{other_pin(unmet)}",
            f"The releases offered are those for an old pip or an old glibc, and {unmet.title} needs glibc "
            f"{wanted[0].glibc}.",
        )
    own = min((each.python for each in machines), key=numbers, default=unmet.python)
    make = new_environment(_python_to_use(wanted, systems, own), failure)
    has = _has_wheels(unmet, wanted)
    if unmet.python and unmet.python not in pythons_of(wanted, unmet.systems):
        return Advice(f"Make {make}.{other_pin(unmet)}", f"{has}, and this one is {own}.")
    if machines and not any(each.python in pythons_of(wanted, [each.system]) for each in machines):
        return Advice(
            f"Make {make}.{other_pin(unmet)}", f"{has}, and the releases offered are those for another."
        )
    # Every machine is offered the releases that are not bound to a Python, so they say nothing.
    unbound = [each.version for each in releases_of(unmet.package) if not each.pythons]
    first = next((version for version in unmet.offered_releases if version not in unbound), None)
    if unmet.offered and first is None:
        unmet = unmet._replace(offered=[])
    if first and unmet.wants_earlier(first) and unmet.python not in _common_pythons(wanted, systems):
        return Advice(f"Make {make}.{other_pin(unmet)}", f"{has}, and for this one it begins at {first}.")
    if unmet.offered and not unmet.searched_pypi:
        return None
    return _cause_not_shown(unmet, wanted, make)


def _cause_not_shown(unmet: Unmet, wanted: list[Release], make: str) -> Advice:
    has, python = _has_wheels(unmet, wanted), unmet.python
    lacking = [system for system in unmet.systems if not pythons_of(wanted, [system])]
    if not unmet.offered and (advice := _system_may_lack_wheels(unmet, has, lacking, make)):
        return advice
    check = "upgrade the installer, and check the index or mirror that it uses"
    if WINDOWS in unmet.systems and not unmet.offered:
        check = f"check that the Python is 64-bit, {check}"
    limits = _other_systems(unmet, lacking)
    if LINUX in unmet.systems and numbers(wanted[0].glibc) > _GLIBC_OF_EVERY_LINUX:
        limits += f" On Linux it needs glibc {wanted[0].glibc}."
        check = f"compare the glibc (`ldd --version`), {check}"
    if _takes_newest(unmet) and not unmet.offered:
        # The log may be from before today's wheels, so the table does not show that its Python had any.
        message = f"The installer found no {unmet.title} for this Python and system."
        if python and numbers(python) < numbers(SETTLED_PYTHON):
            fix = f"First {check}. If the index has no wheels for {python}, use another Python."
            return Advice(fix, message + limits)
        oldest = pythons_of(wanted, unmet.systems)[0]
        why = f"older than {oldest} or newer than the wheels" if unmet.releases else "newer than the wheels"
        return Advice(
            f"Most often the Python is {why}, or 32-bit; `python -VV` shows both. Make {make}. If it stays, "
            "upgrade the installer, and check the index or mirror that it uses.",
            message + limits,
        )
    if python and not unmet.offered and python not in _common_pythons(wanted, unmet.systems)[:-1]:
        fix = (
            f"The wheels for a release's newest Python come late, or only for Linux: make {make}. Or {check}."
        )
        return Advice(fix, f"{has}.{limits}")
    if python:
        return Advice(f"Python {python} is among those, so {check}.{other_pin(unmet)}", f"{has}.{limits}")
    return Advice(
        f"Most often the Python is another: unless `python -VV` shows one of those, make {make}. Otherwise "
        f"{check}.{other_pin(unmet)}",
        f"{has}.{limits}",
    )


def _system_may_lack_wheels(unmet: Unmet, has: str, lacking: list[str], make: str) -> Advice | None:
    """`lacking` are the systems without a wheel, of those that the machine may be."""
    if unmet.on_macos and lacking == [INTEL_MACOS]:
        fix = _for_intel_mac(unmet) + ("" if unmet.python else f" With an arm64 Python, make {make}.")
        return Advice(fix, f"{has}, and on macOS only for arm64.")
    if WINDOWS in lacking and unmet.package.startswith(TORCH):
        if unmet.torch_index is not None:
            return Advice(
                "pip had PyTorch's page, so most often the Python is 32-bit or too new; `python -VV` shows "
                f"both. Make {make}.",
                f"{has}, all of them 64-bit.",
            )
        return Advice(
            f"On Windows, {_OLD_TORCH_ON_WINDOWS}. On any system, the Python must be of that range: make "
            f"{make}.",
            f"{has}, and PyPI has none for Windows.",
        )
    return None


def _other_systems(unmet: Unmet, lacking: list[str]) -> str:
    """A further sentence, on the systems that this release is not made for."""
    if lacking:
        names = " or ".join(SYSTEM_NAMES[system] for system in lacking)
        names = names.replace("Apple silicon or Intel Macs", "macOS")
        if unmet.label or _cuda_index(unmet):
            return f" There is none for {names}, where the plain release from PyPI is the one to take."
        return f" There is none for {names}."
    if unmet.on_macos and unmet.package == "tensorflow":
        return " On Apple silicon it needs an arm64 Python, and before 2.13 was called tensorflow-macos."
    return ""


def _takes_newest(unmet: Unmet) -> bool:
    return not (unmet.pinned or _cuda_index(unmet) or unmet.has_upper_bound)


def _has_wheels(unmet: Unmet, wanted: list[Release]) -> str:
    where = f"On {SYSTEM_NAMES[unmet.systems[0]]}, " if len(unmet.systems) == 1 else ""
    if _cuda_index(unmet):
        where = f"On PyTorch's {unmet.torch_index} index, "
    return f"{where}{unmet.title} has wheels for {_in_words(wanted, unmet.systems)}"


def _removed(unmet: Unmet) -> Advice | None:
    releases = releases_of(unmet.package)
    if not (releases and unmet.wants_earlier(releases[0].version)) or unmet.label:
        return None
    if unmet.offered and numbers(unmet.offered[0]) < numbers(releases[0].version):
        return None
    source = _ARCHIVES.get(unmet.package, "conda or its maker's archive")
    return Advice(
        f"Take it from {source}, under a Python of its time.{other_pin(unmet)}",
        f"PyPI no longer has wheels of {unmet.package} before {releases[0].version}.",
    )


def pythons_needed(unmet: Unmet, unless_met: bool = False) -> str:
    """Such as "Python 3.7 to 3.10", or "" if that is not known or any recent one will do."""
    wanted = _wanted(unmet) if unmet.releases else []
    pythons = pythons_of(wanted, unmet.systems)
    if not pythons or (unless_met and unmet.python in pythons):
        return ""
    return _in_words(wanted, unmet.systems)


def other_pin(unmet: Unmet) -> str:
    """A sentence that names the nearest release that pip was offered."""
    offered = unmet.offered_releases
    if not offered:
        return ""
    if unmet.pinned and numbers(unmet.pinned) <= numbers(offered[-1]):
        nearest = by_distance(offered, unmet.pinned)[0]
    else:
        nearest = offered[0] if unmet.wants_earlier(offered[0]) else offered[-1]
    return f" Or, if the code allows it, change the pin to {unmet.package}=={nearest}."


def _cuda_index(unmet: Unmet) -> bool:
    return not unmet.searched_pypi and bool(cuda_of(unmet.torch_index or ""))


def _wanted(unmet: Unmet) -> list[Release]:
    """The releases that would do, oldest first."""
    wanted = [each for each in releases_of(unmet.package) if satisfies(each.version, unmet.releases)]
    if _cuda_index(unmet) and not unmet.pinned and unmet.package in (TORCH, *COMPANIONS):
        # torch's companions are built for the same Pythons as torch.
        wanted = wanted if unmet.package == TORCH else releases_of(TORCH)
        wanted = [
            each for each in wanted if (line := line_of(each.version)) and unmet.torch_index in line.builds
        ]
    if unmet.label or _cuda_index(unmet):
        # PyTorch's index has builds for Windows of the early releases too, which PyPI lacks.
        wanted = [each._replace(pythons=_with_cuda(each.pythons)) for each in wanted if LINUX in each.pythons]
    if unmet.pinned and not all(each.pythons for each in wanted):
        return []
    return [each for each in wanted if each.pythons]


def _with_cuda(pythons: dict[str, list[str]]) -> dict[str, list[str]]:
    return {system: pythons.get(system, pythons[LINUX]) for system in _WITH_CUDA}


def _machines(unmet: Unmet, wanted: list[Release]) -> list[Machine]:
    """Those that fit both the log and pip's list. Empty where that is not a whole list of PyPI's."""
    if not (unmet.offered and unmet.searched_pypi) or unmet.list_is_cut:
        return []
    releases = releases_of(unmet.package)
    nearest = wanted[-1] if unmet.wants_earlier(unmet.offered_releases[0]) else wanted[0]
    nearest = next(each for each in releases if each.version == nearest.version)
    machines = machines_offered(releases, unmet.offered_releases, nearest)
    machines = [
        each for each in machines if each.system in unmet.systems and unmet.python in (None, each.python)
    ]
    # Linux on Arm is rare, so it counts only where nothing else fits.
    return [each for each in machines if each.system != LINUX_ARM] or machines


def _common_pythons(wanted: list[Release], systems: list[str]) -> list[str]:
    """A release's newest Python often has wheels for Linux only."""
    each_system = [pythons_of(wanted, [system]) for system in systems if system in _WITH_CUDA]
    pythons = pythons_of(wanted, systems)
    return [python for python in pythons if all(python in each for each in each_system if each)] or pythons


def _in_words(wanted: list[Release], systems: list[str]) -> str:
    usual = [system for system in systems if system != LINUX_ARM]
    common = _common_pythons(wanted, systems)
    pythons = pythons_of(wanted, usual) or common
    words = f"Python {pythons[0]} to {common[-1]}" if pythons[0] != common[-1] else f"Python {common[0]}"
    return words if pythons[-1] == common[-1] else f"{words} (and {pythons[-1]} on Linux)"


def _python_to_use(wanted: list[Release], systems: list[str], own: str | None) -> str:
    pythons = _common_pythons(wanted, systems)
    if own and numbers(own) < numbers(pythons[0]):
        return "3.10" if "3.10" in pythons else pythons[:2][-1]
    settled = [each for each in pythons if numbers(each) <= numbers(SETTLED_PYTHON) and each != own]
    return settled[-1] if settled else pythons[0]


def _for_intel_mac(unmet: Unmet) -> str:
    last = [each.version for each in releases_of(unmet.package) if INTEL_MACOS in each.pythons][-1:]
    pin = f"change the pin to {unmet.package}=={last[0]}" if last else "leave it out"
    return (
        "On Apple silicon, the Python must not be an x86-64 one under Rosetta: install an arm64 one, and "
        'make the environment again. `python -c "import platform; print(platform.machine())"` tells which '
        f"it is. On an Intel Mac, {pin}" + (', with "numpy<2".' if unmet.package == TORCH else ".")
    )


def _no_wheel_for_system(unmet: Unmet, wanted: list[Release], systems: list[str]) -> Advice:
    names = " or ".join(SYSTEM_NAMES[each] for each in systems)
    message = f"{unmet.title} has no wheels for {names}."
    if systems != unmet.systems:
        message = f"The releases offered are those for {names}, for which {unmet.title} has no wheels."
    if systems == [INTEL_MACOS] and pythons_of(wanted, [MACOS]):
        return Advice(_for_intel_mac(unmet), message)
    if systems == [WINDOWS] and unmet.package.startswith(TORCH):
        return Advice(
            f"Under {_in_words(wanted, [LINUX]).replace('2.7', '3.5')}, "
            f"{_OLD_TORCH_ON_WINDOWS}.{other_pin(unmet)}",
            f"PyPI has no {unmet.title} for Windows.",
        )
    fix = "Use another system, or build it from source."
    later = [each for each in releases_of(unmet.package) if pythons_of([each], systems)]
    if later and numbers(later[0].version) > numbers(wanted[-1].version):
        fix = (
            f"No other Python helps: its wheels for {names} begin at {later[0].version}. Loosen the pin, or "
            "upgrade the package that has it. Or build this release from source."
        )
    if MACOS in systems and unmet.package == "tensorflow":
        fix = "Before 2.13, the package for Apple silicon is tensorflow-macos, which begins at 2.5."
    elif unmet.package.endswith("-gpu"):
        fix = f"Put {unmet.package.removesuffix('-gpu')} in its place, or build it from source."
    return Advice(fix + other_pin(unmet), message)
