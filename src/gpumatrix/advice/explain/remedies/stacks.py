"""Commands that install torch and its companions. They come from `check`'s own search, so they pass it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from gpumatrix.advice.check import Question, Suggestion
from gpumatrix.advice.check.resolve import resolve
from gpumatrix.advice.check.suggestion import install_command, nearest_stack
from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.remedies.toolkits import drivers_cuda
from gpumatrix.advice.explain.setup import AMPERE
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.families import TORCH
from gpumatrix.model.stack import CPU
from gpumatrix.model.target import LINUX, LINUX_ARM, WINDOWS, Target
from gpumatrix.model.verdict import ANY_DRIVER, Cause
from gpumatrix.verdicts.archs import cubin_runs
from gpumatrix.verdicts.drivers import paired_driver, toolkit_dropped, toolkit_knows
from gpumatrix.verdicts.requirements import required_torch
from gpumatrix.verdicts.torch_builds import (
    as_published,
    build_for_gpu,
    builds_of_torch,
    cuda_of,
    declared_archs,
    line_of,
)
from gpumatrix.verdicts.versions import (
    by_distance,
    installable,
    local_label,
    minor_release,
    numbers,
    public,
    within,
)

COMPANIONS = ("torchvision", "torchaudio")
TORCH_PIN = re.compile(r"(?<= )torch==(\d[\w.+]*\w)")
# Where the log names no GPU, a build for the newest common one is wanted: it also runs on all since Turing.
_LIKELY_GPUS = ("sm_120", "sm_86")
# Where it names no driver, CUDA 12 is the safer choice, since later drivers run it too.
_LIKELY_CUDA = "12.8"
_ABOUT_THE_DRIVER = (Cause.DRIVER_TOO_OLD, Cause.GPU_NOT_VISIBLE)
_RELEASES_TRIED = 3
_NUMPY_1 = re.compile(r"numpy==1\.[\d.]+")
_OLD_GPU = "sm_61"
# Where the log gives no torch, its wording or its Python still shows roughly how old the code is.
_WORDING_OF_RELEASES = {
    "2.11.0": re.compile(
        r"compute capability \(CC\)|not compatible with devices with SM|PyTorch release that"
    ),
    "2.9.1": re.compile(r"Search for `cudaError"),
    "2.8.0": re.compile(
        r"AcceleratorError|Minimum and Maximum cuda|PyTorch with a following"
        r"|capabilities (?:sm_61 )?sm_70 [\w ]{0,60}sm_120"
    ),
    "1.12.1": re.compile(r"supports CUDA capabilities (?:sm_[3-7]\d ?)+(?:compute_37)?\."),
    "1.7.1": re.compile(r"[/\\]THC(?:UNN)?[/\\]|THCudaCheck|cuda runtime error \(\d"),
}
_RELEASE_FOR_PYTHON = {"<3.8": "1.10.2", "<3.9": "2.0.1"}
# It is the first for an RTX 50, and later ones removed much that applications still use.
_USUAL_RELEASE = "2.7.1"
_OLDEST_TABLED = "1.7"


class _TorchQuery(NamedTuple):
    target: Target
    python: str | None
    releases: str  # a specifier, or "" for any
    installed: str  # the log's torch, or ""
    near: str  # the release to stay close to, or "" for the newest
    beside: str  # a further package that must stay in the stack, or ""
    gpu_is_guessed: bool
    needs_label: bool  # PyPI's own build will not do, as on Windows, where that has no CUDA
    gpu_is_logged: bool  # neither guessed nor an example


def likely_release(failure: Failure) -> str:
    """The installed release, or else a guess at one that suits the application."""
    if installed := failure.setup.packages.get(TORCH):
        return public(installed)
    for release, wording in _WORDING_OF_RELEASES.items():
        if wording.search(failure.surroundings):
            return release
    for pythons, release in _RELEASE_FOR_PYTHON.items():
        if within(failure.setup.python or "", pythons):
            return release
    return _USUAL_RELEASE


def install_torch(failure: Failure, releases: str = "") -> str:
    """Words that complete "run ...", for a torch in this range that suits the machine."""
    setup = failure.setup
    if setup.amd:
        return f'`uv pip install --torch-backend auto "torch{releases}" torchvision torchaudio` (for ROCm)'
    if failure.on_jetson:
        return "the installation of torch that NVIDIA gives for your JetPack"
    installed = public(failure.installed(TORCH))
    if (
        within(installed, f"<{_OLDEST_TABLED}")
        and within(installed, releases)
        and (failure.capability or 0) < AMPERE
    ):
        return f'the command for torch {installed} with CUDA on PyTorch\'s page "Previous PyTorch Versions"'
    if command := _oldest_in(failure, releases) or command_for(failure, releases):
        if installed or releases:
            return command
        return _with_note(command, "if the application pins another torch, take that one's CUDA build")
    command = f'`{_any_cuda_build(failure)} "torch{releases}" torchvision torchaudio`'
    if releases and setup.gpu not in (None, CPU) and command_for(failure):
        return f"{command} (but no such torch is known to run on {setup.gpu}, so prefer another cure)"
    return command


def install_beside_torch(failure: Failure, package: str) -> str:
    """Words that complete "run ...", for the package's release that goes with the installed torch."""
    if TORCH in failure.setup.packages and (command := command_for(failure, beside=package)):
        return command
    return (
        f"`uv pip install --torch-backend cuXYZ --reinstall-package {package} {package} torch==VERSION` "
        '(`python -c "import torch; print(torch.__version__)"` prints VERSION+cuXYZ)'
    )


def command_for_build(failure: Failure, torch: str, gpu: str) -> str | None:
    """The command for one build, such as 2.8.0+cu126, or for another if the driver needs that."""
    return command_for(failure.with_only_torch(torch), f"=={public(torch)}", gpu=gpu)


def for_old_gpu(failure: Failure, gpu: str | None) -> str | None:
    """Builds for CUDA 12.6 are the last to cover a GPU before Turing, and no release before 2.7 lacks one."""
    release = max(likely_release(failure), _USUAL_RELEASE, key=numbers)
    return command_for_build(failure, f"{release}+cu126", gpu or _OLD_GPU)


def _with_note(command: str, note: str) -> str:
    return f"{command[:-1]}; {note})" if command.endswith(")") else f"{command} ({note})"


def _any_cuda_build(failure: Failure) -> str:
    """How a command begins that names no build of torch. PyPI's has no CUDA on Windows."""
    return "uv pip install --torch-backend auto" if failure.setup.may_be_windows else "pip install"


def reinstall_torch(failure: Failure) -> str:
    """A bare `torch` would be upgraded, and one without its label would become another CUDA's build."""
    version = failure.setup.packages.get(TORCH)
    if version is None:
        return "`pip install --force-reinstall torch==VERSION`, with the version that `pip show torch` gives"
    if cuda_of(local_label(version)):
        return f"`uv pip install --reinstall --torch-backend {local_label(version)} torch=={version}`"
    return f"`pip install --force-reinstall torch=={public(version)}`"


def _oldest_in(failure: Failure, releases: str) -> str | None:
    """Where torch is merely too old, the smallest step up breaks the least."""
    if not re.fullmatch(r">=[\d.]+", releases) or within(failure.installed(TORCH), releases):
        return None
    wheels = reversed(list(installable(load_catalog(), TORCH, failure.setup.python)))
    series = dict.fromkeys(
        minor_release(wheel.version) for wheel in wheels if within(wheel.version, releases)
    )
    for minor in list(series)[:_RELEASES_TRIED]:
        if command := command_for(failure, f"{releases},=={minor}.*"):
            return command
    return None


def command_for(failure: Failure, releases: str = "", beside: str = "", gpu: str | None = None) -> str | None:
    """`beside` is a further package to install. The installed torch is kept if it is in the range."""
    setup = failure.setup
    platform = setup.platform or LINUX
    if setup.amd or platform not in (LINUX, LINUX_ARM, WINDOWS):
        return None
    gpu = gpu or (setup.gpu if setup.gpu != CPU else None)
    driver = setup.driver or paired_driver(drivers_cuda(failure) or "")
    installed = failure.installed(TORCH)
    assumed_cuda = _LIKELY_CUDA
    if releases == f"=={public(installed)}" and failure.cause not in _ABOUT_THE_DRIVER:
        # A torch that is to be kept is the best evidence of the driver.
        assumed_cuda = max(assumed_cuda, cuda_of(local_label(installed)) or assumed_cuda, key=numbers)
    assumed_driver = paired_driver(assumed_cuda) if platform != LINUX_ARM else None
    # pip takes an installed 2.8.0+cpu for the 2.8.0 that it is asked for, and changes nothing.
    needs_label = setup.may_be_windows or local_label(installed) == CPU
    # A range with an upper end is a step back, which should be as short as it can.
    near = installed or ("" if beside or "<" in releases else likely_release(failure))
    for candidate in [gpu] if gpu else _LIKELY_GPUS:
        target = Target(candidate, driver or assumed_driver, platform)
        query = _TorchQuery(
            target,
            setup.python,
            releases,
            installed,
            near,
            beside,
            gpu_is_guessed=not gpu,
            needs_label=needs_label,
            gpu_is_logged=candidate == setup.gpu,
        )
        suggestion = _search(query)
        if suggestion and (gpu or not suggestion.needs_other_driver):
            if setup.may_be_windows:
                suggestion = with_cuda_label(suggestion)
            return _described(
                suggestion, setup.python, says_driver=not driver or suggestion.needs_other_driver
            )
    return None


def labelled(torch: str) -> str:
    """A plain version stands for its default build."""
    line = line_of(torch)
    return f"{torch}+{line.default}" if line and not local_label(torch) else torch


def with_cuda_label(suggestion: Suggestion) -> Suggestion:
    """The search assumes Linux where the log names no system, but on Windows a plain torch has no CUDA."""
    pin = TORCH_PIN.search(suggestion.command)
    if pin is None or (torch := labelled(pin[1])) == pin[1]:
        return suggestion
    pins = tuple(as_published(f"torch=={torch}") if each == pin[0] else each for each in suggestion.pins)
    command = install_command(pins, suggestion.remove, local_label(torch))
    return replace(suggestion, pins=pins, command=command)


def with_numpy_range(pins: str) -> str:
    """No one release of NumPy 1 has wheels for every Python that an old torch has."""
    return _NUMPY_1.sub('"numpy<2"', pins)


def _described(suggestion: Suggestion, python: str | None, says_driver: bool) -> str:
    needs = []
    if says_driver and suggestion.drivers != ANY_DRIVER:
        needs.append(f"driver {suggestion.drivers}")
    if suggestion.needs_other_python:
        # The nearest Python suits the application's other pins best.
        later = [each for each in suggestion.pythons if numbers(each) > numbers(python or "3")]
        needs.append(f"Python {later[0] if later else suggestion.pythons[-1]} in place of {python}")
    command = suggestion.command if python else with_numpy_range(suggestion.command)
    return f"`{command}`" + (f" (needs {' and '.join(needs)})" if needs else "")


@lru_cache(maxsize=64)
def _search(query: _TorchQuery) -> Suggestion | None:
    catalog = load_catalog()
    target, near = query.target, query.near
    # A GPU that is only guessed is no reason to leave the user's own build or release.
    has_own_build = bool(cuda_of(local_label(query.installed)))
    lacks_build = bool(near) and not build_for_gpu(near, target.gpu, target.platform)
    if query.gpu_is_guessed and target.gpu == _LIKELY_GPUS[0] and (has_own_build or lacks_build):
        return None
    fallback = None
    for tried, torch in enumerate(_candidates(query)):
        pins = {TORCH: torch}
        for package in (*COMPANIONS, query.beside):
            if package:
                pins[package] = made_for(package, torch)
        question = Question(target, query.python, pins)
        suggestion = nearest_stack(resolve(question, catalog), question, catalog, None)
        if suggestion and _keeps(suggestion, query.releases, query.beside):
            if not suggestion.needs_other_driver:
                return suggestion
            fallback = fallback or suggestion
        if tried == _RELEASES_TRIED:
            break
    return fallback


def made_for(package: str, torch: str) -> str:
    """The package's release that names this torch, or "" to leave the choice to the resolver."""
    for wheel in installable(load_catalog(), package, None):
        if required_torch(wheel) == public(torch):
            return wheel.version
    return ""


def _keeps(suggestion: Suggestion, releases: str, beside: str) -> bool:
    versions = dict(pin.split("==") for pin in suggestion.pins if "==" in pin)
    return within(versions.get(TORCH, ""), releases) and beside not in suggestion.remove


def _candidates(query: _TorchQuery) -> Iterator[str]:
    """Builds that may suit the GPU and the driver: the nearest release first, or else the newest."""
    target = query.target
    others = []
    for version in _releases_to_try(query):
        line = line_of(version)
        if line is None or not build_for_gpu(version, target.gpu, target.platform):
            continue
        builds = list(builds_of_torch(version, target, local_label(query.installed)))
        if not query.installed:
            # Where no build is to be kept, one whose libraries know the GPU comes before PyPI's.
            builds.sort(
                key=lambda each: not toolkit_knows(cuda_of(local_label(labelled(each))) or "", target.gpu)
            )
        for build in builds:
            if query.needs_label and not local_label(build):
                build = f"{build}+{line.default}"
            backend = local_label(build) or line.default
            if _suits(cuda_of(backend) or "", target) and has_code(version, backend, target) is not False:
                yield build
                break
            others.append(build)
    yield from others


def _releases_to_try(query: _TorchQuery) -> list[str]:
    catalog, target = load_catalog(), query.target
    versions = []
    for wheel in installable(catalog, TORCH, query.python):
        if not within(wheel.version, query.releases):
            continue
        if not query.gpu_is_logged or build_for_gpu(wheel.version, target.gpu, target.platform):
            versions.append(wheel.version)
    if not versions:
        # Where no torch for this Python covers the GPU, the Python has to change.
        versions = [each for each in reversed(catalog.versions(TORCH)) if within(each, query.releases)]
    return by_distance(versions, query.near) if query.near else versions


def has_code(release: str, backend: str, target: Target) -> bool | None:
    """Whether the build is declared to hold cubins for the GPU. None if nothing is declared."""
    shape = declared_archs(release, backend, target.platform)
    return any(cubin_runs(arch, target.gpu) for arch in shape.sass) if shape else None


def _suits(cuda: str, target: Target) -> bool:
    """Whether the driver is as new as this toolkit's major. `check` has the last word."""
    needed = paired_driver(f"{cuda.partition('.')[0]}.0")
    has_driver = not (target.driver and needed) or numbers(target.driver)[0] >= numbers(needed)[0]
    return has_driver and not toolkit_dropped(cuda, target.gpu)
