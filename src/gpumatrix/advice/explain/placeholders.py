"""Completes a fix: each placeholder, such as `{torch:>=2.6}`, becomes words or a command for this failure."""

import re
from collections.abc import Callable

from gpumatrix.advice.explain.commands import fit_to_setup
from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.remedies import projects, stacks
from gpumatrix.advice.explain.remedies.conflicts import companions, jax, requirements, triton
from gpumatrix.advice.explain.remedies.gpus import kernels, toolchain
from gpumatrix.advice.explain.remedies.libraries import onnxruntime
from gpumatrix.advice.explain.remedies.projects import FRAMEWORKS
from gpumatrix.advice.explain.remedies.toolkits import library_path, site_folder
from gpumatrix.advice.explain.wording import fit_wording
from gpumatrix.model.families import TORCH

# An error that is raised in one of these comes from the package that uses it.
_ONLY_REPORT = ("numpy", "protobuf", "pydantic", "setuptools", "huggingface-hub")


def _torch_for_old_gpu(failure: Failure) -> str:
    return stacks.for_old_gpu(failure, failure.setup.gpu) or stacks.install_torch(failure)


def _framework(failure: Failure) -> str:
    return failure.framework or (TORCH if TORCH in failure.surroundings else "the framework")


def _package(failure: Failure) -> str:
    is_known = failure.culprit not in (None, *_ONLY_REPORT)
    return str(failure.culprit) if is_known else "the package that failed"


def _arch(failure: Failure) -> str:
    if not failure.capability:
        return "the GPU's compute capability"
    major, minor = divmod(failure.capability, 10)
    return f"{major}.{minor}"


def _go_back(failure: Failure, requirement: str) -> str:
    package, limit = requirement.split("<")
    return projects.go_back(package, requirements.install(package, f"<{limit}", failure), failure)


def _update(failure: Failure) -> str:
    """Code that worked for its authors mostly fails beside a library that is newer than theirs."""
    # The framework only reports the mistake, and moving it alone would break its companions.
    library = next((name for name in failure.packages if name not in FRAMEWORKS), None)
    if library is None:
        return "If the code is somebody else's, update it, and install the releases that it pins."
    return (
        f"If the code is somebody else's, update it, or install the {distribution_of(library)} that it was "
        "written for, which may be older or newer than yours."
    )


def _unset_library_path(failure: Failure) -> str:
    if failure.uses_system_cuda:
        path = library_path(failure)
        return f"put the CUDA and cuDNN that the program was built for, and no others, on {path}"
    if failure.on_windows:
        return "take the CUDA toolkit's and cuDNN's folders off PATH"
    return "run `unset LD_LIBRARY_PATH`, or take the system's CUDA and cuDNN off it"


_WITH_ARGUMENT: dict[str, Callable[[Failure, str], str]] = {
    "torch": stacks.install_torch,
    "torch_with": stacks.install_beside_torch,
    "pair": companions.pair_with_torch,
    "jax": jax.install_jax,
    "go_back": _go_back,
}
_PLAIN: dict[str, Callable[[Failure], str]] = {
    "torch_for_old_gpu": _torch_for_old_gpu,
    "same_torch": stacks.reinstall_torch,
    "onnxruntime_gpu": onnxruntime.install_gpu_build,
    "triton": triton.install_triton,
    "toolkit": toolchain.install_toolkit,
    "package": _package,
    "framework": _framework,
    "update": _update,
    "arch": _arch,
    "cuda": lambda failure: failure.torch_cuda or "VERSION",
    "cuda_for_gpu": lambda failure: kernels.cuda_for(failure.setup.gpu),
    "python": lambda failure: failure.setup.python or "3",
    "site": site_folder,
    "unset_library_path": _unset_library_path,
}
_PLACEHOLDER = re.compile(rf"\{{({'|'.join([*_WITH_ARGUMENT, *_PLAIN])})(?::([^}}]*))?\}}")


def fill_in(template: str, failure: Failure) -> str:
    def value(found: re.Match[str]) -> str:
        name, argument = found[1], found[2] or ""
        words = _PLAIN[name](failure) if name in _PLAIN else _WITH_ARGUMENT[name](failure, argument)
        torch = failure.setup.packages.get(TORCH)
        if name == "torch" and f" torch=={torch} " in words and "uninstall" not in template.lower():
            return f"{words} (the log shows this torch already)"
        return words

    fix = _PLACEHOLDER.sub(value, template)
    if "SITE_PACKAGES" in fix:
        fix += " `python -m site` shows the folder that SITE_PACKAGES stands for."
    return fit_to_setup(fit_wording(fix, failure), failure.setup)
