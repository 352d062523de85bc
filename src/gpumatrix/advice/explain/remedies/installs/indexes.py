"""A release that the index does not have, and the Python or index that has it."""

import re
import sys

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.installs.pythons import new_environment, python_for
from gpumatrix.advice.explain.remedies.installs.unmet import Unmet, unmet_in
from gpumatrix.advice.explain.remedies.installs.wheel_pythons import releases_of
from gpumatrix.advice.explain.remedies.installs.wheels import (
    SETTLED_PYTHON,
    from_table,
    other_pin,
    pythons_needed,
)
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS
from gpumatrix.advice.explain.setup import INTEL_MACOS, MACOS
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.families import TORCH, on_torch_index
from gpumatrix.model.target import LINUX_ARM, WINDOWS
from gpumatrix.verdicts.requirements import required_torch
from gpumatrix.verdicts.torch_builds import (
    as_published,
    cuda_of,
    line_of,
    missing_build,
    predates_torch_index,
)
from gpumatrix.verdicts.versions import local_label, minor_release, numbers, public, release_of, within

_NEEDS_CUDA = re.compile(r"nvidia-.+|cuda-.+|.+-cu(?:da)?1\d.*|triton|.+-gpu|tensorrt.*")
_IS_32_BIT = re.compile(r"(?i)python3\d\d?-32\b|-win32\.whl|32 bit \(Intel\)|\b32[ -]?bit python|armv[67]l")
_IS_MUSL = re.compile(r"(?i)musllinux|\balpine\b")
_NEEDS_64_BIT_GLIBC = re.compile(
    r"torch(?:vision|audio|text)?|tensorflow(?:-gpu)?|jaxlib|onnxruntime(?:-gpu)?"
)
_FIRST_CUDA_LISTED_IN_FULL = 102
_FROM_NVIDIA = re.compile(r"nvidia-.+|tensorrt[-\w]*-libs")
_FOR_EVERY_MACHINE = ("setuptools", "wheel", "pip", "packaging", "requests", "numpy", "cython")
_IGNORED_FOR_PYTHON = re.compile(r"[:;] (\d\S*) Requires-Python ([<>=!~\d.,* ]+)")
_PYTHON_TAG_NEEDED = re.compile(r"matching Python \w+ tag \(e\.g\., `cp3(\d+)")
_OF_TORCH = (TORCH, *COMPANIONS)
# People give these to pip by mistake. Other modules' names may be distributions of their own.
_MODULES = ("cv2", "pil", "yaml", "skimage")
_NEWER_THAN_ANY_PYTHON = "4"


def no_such_release(failure: Failure) -> Advice | None:
    unmet = unmet_in(failure)
    if unmet is None:
        return None
    for reason in (
        _unreleased,
        _not_for_32_bit_or_musl,
        _not_for_this_system,
        _only_on_pypi,
        _python_ruled_out,
        _never_built,
        _index_lacks_python,
        _build_on_other_index,
        from_table,
        _not_listed,
    ):
        if advice := reason(unmet, failure):
            return advice
    return _without_table(unmet, failure)


def _unreleased(unmet: Unmet, failure: Failure) -> Advice | None:
    pin = re.search(rf"{re.escape(unmet.package)}==([\d.]+?)(?:a0\+|\.dev20\d{{6}})", failure.message)
    if pin is None:
        return None
    return Advice(
        f"Change the pin to a release, such as {unmet.package}=={pin[1]}, or run in the container that the "
        "list came from.",
        f"That {unmet.package} is a nightly, which is deleted after a while, or a container's own build.",
    )


def _not_for_32_bit_or_musl(unmet: Unmet, failure: Failure) -> Advice | None:
    package = unmet.package
    if _NEEDS_64_BIT_GLIBC.fullmatch(package) and not unmet.offered:
        if _IS_32_BIT.search(failure.surroundings):
            return Advice(
                f"Install a 64-bit {pythons_needed(unmet) or 'Python'}, and make the environment again with "
                "it.",
                f"This Python is 32-bit, and {package} has only 64-bit wheels.",
            )
        if _IS_MUSL.search(failure.surroundings):
            return Advice(
                "Use a Linux with glibc, such as the `slim` image of Python.",
                f"{package} has no wheels for Alpine or another Linux with musl.",
            )
    return None


def _not_for_this_system(unmet: Unmet, failure: Failure) -> Advice | None:
    package, label = unmet.package, unmet.label
    if unmet.on_macos and package in _OF_TORCH and (label or cuda_of(unmet.torch_index or "")):
        python = f" It needs {needed}." if (needed := pythons_needed(unmet)) else ""
        return Advice(
            f"Install the plain {unmet.title}, with no +{label or 'cuXYZ'} and without PyTorch's "
            f"index.{python}",
            "PyTorch's builds for CUDA, and those with a label such as +cpu, do not exist for macOS.",
        )
    if unmet.on_macos and _NEEDS_CUDA.fullmatch(package):
        fix = "Take it out of the requirements, with the other packages for CUDA."
        if package.endswith("-gpu"):
            fix = f"Put {package.removesuffix('-gpu')} in its place."
        elif package.startswith("nvidia-"):
            fix += " If torch brought it into a lock file, lock again with another release of torch."
        return Advice(fix, f"macOS has no CUDA, so {package} has no wheel for it.")
    if package == "triton" and WINDOWS in unmet.systems and not unmet.offered:
        return Advice(
            "On Windows, take it out of the requirements and install triton-windows; on macOS, leave it out. "
            f"On Linux, use {pythons_needed(unmet) or 'a 64-bit Python that it has wheels for'}, or loosen "
            "the pin.",
            "triton has wheels only for Linux, and before 3.5 only for x86-64.",
        )
    if (unmet.torch_index or "").startswith("rocm") and (unmet.on_macos or failure.on_windows):
        return Advice(
            "On Windows, use WSL 2, or AMD's own wheels where they cover the GPU. On macOS, leave the "
            "index out.",
            "PyTorch's ROCm indexes have wheels only for Linux.",
        )
    if failure.setup.jetson and (package in _OF_TORCH or package.endswith("-gpu")):
        return Advice(
            f"Install NVIDIA's wheel or container of {package} for your JetPack, and take it out of the "
            "requirements.",
            f"The usual indexes have no {package} that uses a Jetson's GPU.",
        )
    return None


def _only_on_pypi(unmet: Unmet, failure: Failure) -> Advice | None:
    if unmet.searched_pypi or unmet.package in (*on_torch_index(), "triton"):
        return None
    return Advice(
        f"Install torch from that index first, and {unmet.package} in a second command without --index-url. "
        "Or write --extra-index-url in its place.",
        f"The installer looked only on PyTorch's index, which does not have this {unmet.package}.",
    )


def _python_ruled_out(unmet: Unmet, failure: Failure) -> Advice | None:
    """pip lists the releases that it ignored for their Python, though without their packages' names."""
    ignored = dict(_IGNORED_FOR_PYTHON.findall(failure.surroundings))
    # The table says more than a guess at whose releases those are, and among many packages it is too wild.
    is_one_of_many = "Collecting " in failure.surroundings
    is_guess = not (unmet.releases or unmet.offered or releases_of(unmet.package) or is_one_of_many)
    release = max(ignored, key=numbers, default="") if is_guess else unmet.pinned
    allowed = ignored.get(release, "").replace(" ", "")
    # Where the log gives no Python, one that misses a range with an upper end is most often too new.
    own = unmet.python or (_NEWER_THAN_ANY_PYTHON if "<" in allowed else None)
    python = allowed and python_for(allowed, own)
    if not python:
        return None
    make = f"Make {new_environment(python, failure)}."
    if is_guess:
        return Advice(
            f"{make} If those are another package's, check that PyPI has this one, and for your system.",
            f"pip passed over releases that need Python {allowed}, most likely those of {unmet.package}.",
        )
    return Advice(
        make + other_pin(unmet), f"{unmet.title} needs Python {allowed}, and this one is not in that range."
    )


def _never_built(unmet: Unmet, failure: Failure) -> Advice | None:
    """People put their own CUDA into the pin or the address, although PyTorch builds for only a few."""
    label = unmet.label or ("" if unmet.searched_pypi else unmet.torch_index or "")
    if unmet.package not in _OF_TORCH or not cuda_of(label):
        return None
    own_cuda = "torch brings its own CUDA, which need not be the one that is installed."
    wheel = release_of(load_catalog(), unmet.package, unmet.pinned)
    torch = wheel and (wheel.version if wheel.name == TORCH else required_torch(wheel))
    if torch and (line := line_of(torch)) and missing_build(torch, label):
        nearest = min(line.builds, key=lambda build: abs(int(build[2:]) - int(label[2:])))
        return Advice(
            f"Install it {_from_torch_index(unmet, nearest)} {own_cuda}",
            f"torch {minor_release(torch)} was never built for {label}, only for {', '.join(line.builds)}.",
        )
    lines = filter(None, map(line_of, load_catalog().versions(TORCH)))
    known = {int(build[2:]) for line in lines for build in (*line.builds, *line.perhaps) if cuda_of(build)}
    asked = int(label[2:])
    if unmet.offered or asked in known or asked < _FIRST_CUDA_LISTED_IN_FULL:
        return None
    if asked > max(known):
        return Advice(
            f"Check that PyTorch has builds for {label}, and if not put cu{max(known)} in its place. "
            f"{own_cuda} If it has, use a 64-bit Python that is a release or two behind the newest.",
            f"pip found no {unmet.title} for {label}, which is later than any CUDA that is known here.",
        )
    return Advice(
        f"Put cu{max(each for each in known if each < asked)} in place of {label}. {own_cuda}",
        f"No release of torch is known to be built for {label}.",
    )


def _index_lacks_python(unmet: Unmet, failure: Failure) -> Advice | None:
    """The table knows PyPI's wheels, and an index for an older CUDA ends at an older Python."""
    tag = _PYTHON_TAG_NEEDED.search(failure.message)
    if tag is None or unmet.searched_pypi or unmet.releases:
        return None
    return Advice(
        "Take the packages from PyTorch's index for a later CUDA that your driver supports, or make the "
        "environment again with an older Python.",
        f"PyTorch's {unmet.torch_index} index has no {unmet.package} for Python 3.{tag[1]}.",
    )


def _build_on_other_index(unmet: Unmet, failure: Failure) -> Advice | None:
    package, label, pinned = unmet.package, unmet.label, unmet.pinned
    if not (label and pinned):
        return None
    if package not in (*on_torch_index(), "torchtext"):
        return Advice(
            f"Give pip the index or page of {package}'s maker, with --extra-index-url or -f, and check that "
            f"it lists this build for your Python and system. Or drop +{label}.",
            f"pip found no build +{label} of {unmet.title}. PyPI has no builds with such a label.",
        )
    if predates_torch_index(package, pinned):
        return Advice(f"Run `pip install {package}=={pinned}`.", f"{unmet.title} has no build +{label}.")
    builds = [local_label(each) for each in unmet.offered or () if public(each) == pinned]
    if labels := ", ".join(f"+{each}" for each in builds if each):
        return Advice(
            f"Take one of those, or install it {_from_torch_index(unmet, label)}",
            f"Where pip looked, {unmet.title} has the builds {labels}, and not +{label}.",
        )
    if builds and (unmet.torch_index in ("", label) or unmet.systems == [LINUX_ARM]):
        return Advice(
            f"On macOS or Arm, take +{label} off the pin. Elsewhere, check that pip reaches PyTorch's index.",
            f"pip found {unmet.title}, but no build +{label} for this machine. macOS has no such builds, and "
            "Arm has few.",
        )
    may_be_mac = f" On macOS, take +{label} off the pin." if {MACOS, INTEL_MACOS} & {*unmet.systems} else ""
    if builds:
        return Advice(
            f"Install it {_from_torch_index(unmet, label)}{may_be_mac}",
            f"pip found {unmet.title}, but its build +{label} is only on PyTorch's own index.",
        )
    advice = from_table(unmet, failure) or _without_table(unmet, failure)
    if advice is None or unmet.torch_index in ("", label) or label in unmet.offered_labels:
        return advice
    if unmet.offered is None and unmet.python and not pythons_needed(unmet, unless_met=True):
        return Advice(
            f"Install it {_from_torch_index(unmet, label)} If pip has that index already, check that this "
            f"Python is 64-bit (`python -VV`).{may_be_mac}",
            f"{unmet.title}+{label} is only on PyTorch's own index, and only for Linux and Windows.",
        )
    return advice._replace(
        fix=f"{advice.fix} The build +{label} comes only {_from_torch_index(unmet, label)}"
    )


def _not_listed(unmet: Unmet, failure: Failure) -> Advice | None:
    """Unlike pip, uv has other words for a release that exists but does not suit the machine."""
    if "there is no version of" not in failure.message:
        return None
    return Advice(
        f"Correct the pin: `pip index versions {unmet.package}` lists the releases. With several indexes, uv "
        "looks only on the first that has the package, unless it is given "
        "`--index-strategy unsafe-best-match`.",
        f"The index that uv looked on has no {unmet.title}.",
    )


def _from_torch_index(unmet: Unmet, label: str) -> str:
    pin = as_published(f"{unmet.package}=={unmet.pinned}+{label}")
    return (
        f"from PyTorch's index: `uv pip install --torch-backend {label} {pin}`, or give pip the {label} "
        "index with --extra-index-url."
    )


def _without_table(unmet: Unmet, failure: Failure) -> Advice | None:
    """What the name and pip's list of releases show by themselves, for a package that the table lacks."""
    return _from_name(unmet) or _from_offered(unmet, failure)


def _from_name(unmet: Unmet) -> Advice | None:
    package = unmet.package
    if package in _MODULES:
        name = distribution_of(package)
        return Advice(
            f"Run `pip install {name}`.", f"{package} is a module's name, and its package is {name}."
        )
    if package in sys.stdlib_module_names and not unmet.offered:
        return Advice("Take it out of the requirements.", f"{package} comes with Python itself.")
    if _FROM_NVIDIA.fullmatch(package):
        return Advice(
            "On macOS, Windows or Arm, take it out of the requirements if they were frozen on Linux. "
            "Otherwise upgrade pip and add NVIDIA's own index with --extra-index-url, or loosen the pin of "
            "what asks for it.",
            f"pip found no {unmet.title} for this machine. NVIDIA builds many releases only for Linux on "
            "x86-64, and keeps some only on its own index.",
        )
    if package in _FOR_EVERY_MACHINE and unmet.offered == []:
        return Advice(
            "Check the network, the proxy and the index in `pip config list`. Offline, install it "
            "beforehand, and build with --no-build-isolation.",
            f"{package} exists for every machine, so pip did not reach an index that has it.",
        )
    return None


def _from_offered(unmet: Unmet, failure: Failure) -> Advice | None:
    package, offered = unmet.package, unmet.offered_releases
    if unmet.offered is None or (unmet.list_is_cut and not offered):
        return None
    if not offered:
        return _none_offered(unmet, failure)
    if not unmet.pinned and any(within(version, unmet.releases) for version in offered):
        return None
    if unmet.wants_earlier(offered[0]):
        return Advice(
            f"Most often the Python is too new for it: use one from the time of {unmet.title}. Old releases "
            f"may also have been removed.{other_pin(unmet)}",
            f"For this Python and system, {package} begins at {offered[0]}.",
        )
    if unmet.wants_later(offered[-1]) and not unmet.list_is_cut:
        if not unmet.searched_pypi:
            fix = (
                f"pip looked only on PyTorch's {unmet.torch_index} index, and each of those has only some "
                "releases for each system. Take torch and this package from the index for a later CUDA."
            )
        else:
            fix = (
                "Later releases most often need a newer Python, and else a newer pip, a newer glibc or "
                "another system; their list of files shows which. If PyPI does not list that release, it "
                "comes from its maker's own index or repository."
            )
        return Advice(
            fix + other_pin(unmet), f"For this Python and system, the index ends at {package} {offered[-1]}."
        )
    return Advice(
        "That release may not exist, may lack a wheel for this machine, or may be only on its maker's own "
        f"index.{other_pin(unmet)}",
        f"pip was offered other releases of {package}, but not {unmet.pinned or unmet.releases}.",
    )


def _none_offered(unmet: Unmet, failure: Failure) -> Advice:
    fix = (
        "Compare your Python (`python -VV`) and system with the wheels in its list of files. Most often the "
        "Python is newer than they are, or 32-bit; or they are for another system or a newer glibc."
    )
    if unmet.on_macos or unmet.systems == [LINUX_ARM]:
        fix = (
            "Its list of files shows whether it has wheels for this system and processor; many have none for "
            "macOS or Arm. If it has, use one of their Pythons. If not, try conda-forge, or build it from "
            "source."
        )
    elif unmet.python and numbers(unmet.python) > numbers(SETTLED_PYTHON):
        fix = (
            f"Most often it has no wheels for Python {unmet.python}: make "
            f"{new_environment(SETTLED_PYTHON, failure)}, or with the newest that its list of files shows."
        )
    if not load_catalog().versions(unmet.package):
        fix += " Also check the name, that it is on PyPI at all, and that pip reaches the index."
    return Advice(fix, f"pip saw no release of {unmet.package} at all for this Python and system.")
