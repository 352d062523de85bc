"""Which packages are worth knowing of, and the name under which pip knows a module."""

from functools import cache

from packaging.utils import canonicalize_name

from gpumatrix.advice.explain.python_names import tabled_packages
from gpumatrix.files import read_data
from gpumatrix.model.families import all_families

# These have no family file, but their versions are worth showing beside the causes.
_OTHER_PACKAGES = (
    *("jaxlib", "keras", "ml-dtypes", "protobuf", "setuptools", "pydantic", "tokenizers", "onnx", "tensorrt"),
    *("torchtext", "dgl", "mmcv", "mmcv-full", "detectron2", "paddlepaddle-gpu", "numba"),
)


@cache
def renamed_distributions() -> dict[str, str]:
    return dict(read_data("signatures/distributions.toml")["renamed"])


def distribution_of(module: str) -> str:
    """The name to give pip for a top-level module."""
    return renamed_distributions().get(module) or canonicalize_name(module)


def owner_of_extension(module: str) -> str | None:
    """A compiled module outside any package seldom has its distribution's name, so none is guessed."""
    name = distribution_of(module)
    return name if module in renamed_distributions() or name in package_names() else None


@cache
def package_names() -> list[str]:
    names = [*_OTHER_PACKAGES, *map(distribution_of, tabled_packages())]
    for family in all_families():
        names += family.distributions
        if family.cpu_distribution:
            names.append(family.cpu_distribution)
    return names
