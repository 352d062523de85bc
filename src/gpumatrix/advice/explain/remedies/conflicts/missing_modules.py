"""A top-level module that is not installed, and where to get it without trusting its name."""

import re

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.projects import BUILT_FOR_TORCH, FROM_THEIR_REPOSITORY, is_on_the_index
from gpumatrix.advice.explain.signatures import load_lists

_NO_MODULE = re.compile(r"No module named '?(\w+)(?:'|$)")
_NAMED_FOR_CUDA = ("cupy", "paddle", "mxnet", "tensorrt", "jax", "jaxlib", "faiss")


def missing_module(failure: Failure) -> Advice | None:
    match = _NO_MODULE.search(failure.line)
    if match is None:
        return None
    if match[1] in load_lists()["folder_names"]:
        return Advice(
            f"{match[1]} is most likely a folder of the application, and the index's package of that name is "
            "another. Run from the application's top folder, or put that on PYTHONPATH, and fetch any "
            "submodules that its instructions name."
        )
    return Advice(_install_module(match[1]))


def _install_module(module: str) -> str:
    package = distribution_of(module)
    interpreter = "with the interpreter that runs the program"
    if package.startswith("-"):
        return (
            f"{module} is an inner module of a package or of Python itself, and no name to give pip. "
            "Reinstall or rebuild whichever imports it."
        )
    if package in FROM_THEIR_REPOSITORY:
        return (
            f"Install {package} from its repository, {FROM_THEIR_REPOSITORY[package]} on GitHub, as the "
            f"application's instructions say, {interpreter} and with --no-build-isolation. Do not take a "
            "package of that name from the index."
        )
    if package in BUILT_FOR_TORCH:
        return (
            f"Install {package} as the application's instructions say, {interpreter}. Take its build for the "
            "torch and CUDA that you have, or compile it with pip's --no-build-isolation."
        )
    if not is_on_the_index(package):
        return (
            f"Install the application's requirements {interpreter}. The package that holds {module} may have "
            "another name on the index, so take that from the application's or the library's instructions. "
            f"If {module} is part of the application, run from its folder, or put that on PYTHONPATH."
        )
    for_cuda = ", or its build for your CUDA" if module in _NAMED_FOR_CUDA else ""
    return (
        f"Run `pip install {package}` {interpreter}{for_cuda}. If the application pins a release, take that "
        "one."
    )
