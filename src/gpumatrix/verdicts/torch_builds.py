"""Which build of torch a stack means, and whether it was ever made."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
from packaging.version import Version

from gpumatrix.files import read_data
from gpumatrix.gpus import describe
from gpumatrix.model.facts import FatbinShape, WheelFacts
from gpumatrix.model.families import TORCH, family_of
from gpumatrix.model.stack import AUTO, CPU, Stack
from gpumatrix.model.target import LINUX, Target
from gpumatrix.model.verdict import Cause, Finding, Severity
from gpumatrix.verdicts.archs import cubin_runs
from gpumatrix.verdicts.drivers import toolkit_knows
from gpumatrix.verdicts.requirements import required_torch
from gpumatrix.verdicts.versions import (
    Releases,
    installable,
    local_label,
    minor_release,
    numbers,
    parsed,
    public,
    release_of,
    satisfies,
    supports_python,
    within,
)


class TorchBuild(Struct, frozen=True):
    backend: str | None  # `cu126` or `cpu` on PyTorch's index; None: PyPI's build
    cuda: str | None


class ReleaseLine(Struct, frozen=True):
    """The CUDA builds of one minor release."""

    default: str
    builds: tuple[str, ...]
    perhaps: tuple[str, ...] = ()
    open: bool = False

    def rules_out(self, backend: str) -> bool:
        return not self.open and backend not in self.builds + self.perhaps


@cache
def declarations() -> dict[str, Any]:
    return read_data("torch_builds.toml")


@cache
def line_of(version: str) -> ReleaseLine | None:
    entry = declarations()["lines"].get(minor_release(version))
    return msgspec.convert(entry, ReleaseLine) if entry else None


def backend_of(cuda: str) -> str:
    return "cu" + minor_release(cuda).replace(".", "")


def cuda_of(backend: str) -> str | None:
    """12.6 for `cu126`; None for `cpu` and for labels of other makers."""
    match = re.fullmatch(r"cu(\d{1,2})(\d)", backend)
    return f"{match[1]}.{match[2]}" if match else None


def without_cuda(backend: str) -> bool:
    return backend.startswith(("cpu", "rocm", "xpu"))


def pypi_has_cuda(version: str, platform: str) -> bool:
    releases = declarations()["cuda_on_pypi"].get(platform)
    return releases is not None and within(version, releases)


def has_cxx11_abi(version: str, backend: str, platform: str) -> bool:
    """An extension loads only beside a torch with the same C++ ABI. An empty `backend` is PyPI's build."""
    for entry in declarations()["cxx11_abi"]:
        is_this_build = "builds" not in entry or backend in entry["builds"] or platform != LINUX
        if within(version, entry["torch"]) and is_this_build:
            return True
    return False


def declared_archs(version: str, backend: str, platform: str) -> FatbinShape | None:
    """The archs that PyTorch's build scripts name for one build."""
    for entry in declarations()["archs"].get(platform, ()):
        if backend in entry["builds"] and within(version, entry["torch"]):
            sass = tuple(f"sm_{arch}" for arch in entry.get("sass", ()))
            ptx = tuple(f"sm_{arch}" for arch in entry.get("ptx", ()))
            return FatbinShape(1, sass, ptx)
    return None


def build_for_gpu(version: str, gpu: str, platform: str) -> str | None:
    """A build of the same release that is declared to have cubins for this GPU."""
    line = line_of(version)
    if line is None:
        return None
    for backend in reversed(line.builds):
        shape = declared_archs(version, backend, platform)
        if shape and any(cubin_runs(arch, gpu) for arch in shape.sass):
            return f"{public(version)}+{backend}"
    return None


def builds_of_torch(version: str, target: Target, preferred: str = "") -> Iterator[str]:
    """The builds of a release: the user's kind, the default one, then the others, newest CUDA first."""
    line = line_of(version)
    if line and preferred in line.builds:
        yield f"{version}+{preferred}"
    backends = [line.default, *reversed(line.builds)] if line else []
    if pypi_has_cuda(version, target.platform) or target.gpu == CPU:
        yield version
        if not describe(target.gpu).tegra:  # there, only a label says which build is meant
            backends = [backend for backend in backends if backend != backends[0]]
    # NVRTC cannot compile for a GPU that its toolkit does not know, even where the cubins run.
    backends.sort(key=lambda backend: not toolkit_knows(cuda_of(backend) or "", target.gpu))
    for backend in dict.fromkeys(backends):
        if backend != preferred:
            yield f"{version}+{backend}"


def with_build_label(name: str, version: str, backend: str | None) -> str:
    """`2.8.0+cu126` for a package that PyTorch's index builds for each CUDA; any other version as it is."""
    if not backend or version == AUTO or local_label(version):
        return version
    if family_of(name).builds_on_torch_index == "none" or predates_torch_index(name, version):
        return version
    return f"{version}+{backend}"


def predates_torch_index(name: str, version: str) -> bool:
    """Whether PyTorch's index has later releases of this package, but only PyPI has this one."""
    entry, release = declarations()["on_index"].get(name), parsed(version)
    return entry is not None and release is not None and release < Version(entry["first"])


def as_published(pin: str, platform: str = LINUX) -> str:
    """The pin without its +cuXYZ where the index's wheel has none, since no installer would find it."""
    name, _, version = pin.partition("==")
    label = local_label(version)
    if not cuda_of(label):
        return pin
    has_label = True
    if entry := declarations()["on_index"].get(name):
        releases = entry["labelled"].get(label)
        has_label = bool(releases) and within(version, releases) and not predates_torch_index(name, version)
    for bare in declarations()["unlabelled"].get(name, ()):
        is_that_build = bare.get("build", label) == label and bare.get("platform", platform) == platform
        if is_that_build and within(version, bare["releases"]):
            has_label = False
    return pin if has_label else f"{name}=={public(version)}"


def choose_build(stack: Stack, catalog: Releases) -> TorchBuild | Finding:
    """Where the stack's torch comes from. What the data cannot rule out is left for the lock to try."""
    cuda = minor_release(stack.cuda) if stack.cuda else None
    typed = stack.packages.get(TORCH)
    if typed is None and not any(family_of(name).brings_torch for name in stack.packages):
        return TorchBuild(None, cuda)
    cuda = cuda or _cuda_of_the_extra_index(stack, catalog)
    if typed is None or typed == AUTO:
        return _for_any_torch(stack, cuda, catalog)

    label = local_label(typed)
    if label and cuda and label != backend_of(cuda):
        return _no_such_build(
            f"torch {typed} is not a build for CUDA {cuda}", fix=f"use torch {public(typed)}, or drop cuda"
        )
    read = release_of(catalog, TORCH, typed)
    if read and read.pythons and not supports_python(read, stack.python):
        return _no_such_build(
            f"torch {read.version} was never built for Python {minor_release(stack.python)}",
            f"it has wheels for Python {', '.join(read.pythons)}",
            f"use Python {read.pythons[-1]}, or another torch",
        )
    default = read.cuda if read else None
    if default is None and (line := line_of(typed)):
        default = cuda_of(line.default)
    if not pypi_has_cuda(typed, stack.platform):
        default = None
    if label == "cpu" or cuda_of(label):
        build = TorchBuild(label, cuda_of(label))
    elif label:
        build = TorchBuild(None, None)  # another maker's build
    elif cuda in (None, default):
        build = TorchBuild(None, default)
    else:
        build = TorchBuild(backend_of(cuda), cuda)
    return missing_build(typed, build.backend or "") or build


def missing_build(version: str, backend: str) -> Finding | None:
    """Nightlies and vendors' builds are made for other CUDA versions too, so only a release is ruled out."""
    line, release = line_of(version), parsed(version)
    if line is None or release is None or release.is_prerelease:
        return None
    if not cuda_of(backend) or not line.rules_out(backend):
        return None
    declared = [cuda_of(known) or known for known in line.builds]
    return _no_such_build(
        f"torch {public(version)} was never built for CUDA {cuda_of(backend)}",
        f"PyTorch declares builds for CUDA {', '.join(declared)}",
        f"use CUDA {cuda_of(line.default)}, which is PyPI's build",
    )


def _torch_of_its_time(catalog: Releases, name: str, version: str) -> str | None:
    read = release_of(catalog, name, version)
    if read is None or name == TORCH or family_of(name).builds_on_torch_index == "none":
        return None
    return required_torch(read) or declarations()["built_with"].get(name, {}).get(read.version)


def companion_lacks_build(catalog: Releases, name: str, version: str, backend: str) -> bool:
    """PyTorch builds torchvision and the like for no CUDA that the torch of the same time lacks."""
    torch = _torch_of_its_time(catalog, name, version)
    return torch is not None and missing_build(torch, backend) is not None


def companion_may_lack_build(catalog: Releases, name: str, version: str, backend: str) -> bool:
    """An open list of builds rules out none, but one for an earlier major of CUDA is unlikely."""
    line = line_of(_torch_of_its_time(catalog, name, version) or "")
    cuda = cuda_of(backend)
    if line and line.open and cuda and numbers(cuda)[0] < numbers(cuda_of(line.default) or "")[0]:
        return True
    return companion_lacks_build(catalog, name, version, backend)


def _newest_torch(stack: Stack, catalog: Releases) -> WheelFacts | None:
    allowed = stack.ranges.get(TORCH, "")
    for release in installable(catalog, TORCH, stack.python):
        if satisfies(release.version, allowed):
            return release
    return None


def _cuda_of_the_extra_index(stack: Stack, catalog: Releases) -> str | None:
    """pip picks the release first, and takes its build from an extra index only if that index has one."""
    backend = stack.project.torch_backend if stack.project else None
    version = stack.packages.get(TORCH, AUTO)
    if backend is None or local_label(version):
        return None
    if version == AUTO and (newest := _newest_torch(stack, catalog)):
        version = newest.version
    line = line_of(version)
    return cuda_of(backend) if line and backend in line.builds + line.perhaps else None


def _for_any_torch(stack: Stack, cuda: str | None, catalog: Releases) -> TorchBuild:
    if cuda is None:
        return TorchBuild(None, None)
    newest = _newest_torch(stack, catalog)
    on_pypi = newest is not None and newest.cuda == cuda and stack.as_of is None
    if newest and not pypi_has_cuda(newest.version, stack.platform):
        on_pypi = False
    return TorchBuild(None if on_pypi else backend_of(cuda), cuda)


def _no_such_build(message: str, evidence: str = "", fix: str = "") -> Finding:
    return Finding(Cause.NO_SUCH_BUILD, Severity.ERROR, message, evidence, fix)
