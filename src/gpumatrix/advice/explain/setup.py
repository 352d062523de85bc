"""What is known of the machine and the packages that failed, and which packages are worth knowing of."""

from functools import cache

from msgspec import Struct
from packaging.utils import canonicalize_name

from gpumatrix.advice.explain.python_names import tabled_packages
from gpumatrix.files import read_data
from gpumatrix.model.families import all_families
from gpumatrix.model.target import WINDOWS

# These have no family file, but their versions are worth showing beside the causes.
_OTHER_PACKAGES = (
    *("jaxlib", "keras", "ml-dtypes", "protobuf", "setuptools", "pydantic", "tokenizers", "onnx", "tensorrt"),
    *("torchtext", "dgl", "mmcv", "mmcv-full", "detectron2", "paddlepaddle-gpu", "numba"),
)


class LoggedEnvironment(Struct, frozen=True):
    gpu: str | None = None
    driver: str | None = None
    python: str | None = None
    platform: str | None = None
    conda: bool = False  # a torch with no +cuXYZ may then be any build
    packages: dict[str, str] = {}  # distribution -> version
    container: bool = False
    site_packages: str | None = None
    embedded_python: str | None = None  # the interpreter that a portable application brings with it
    read_from: str | None = None  # the interpreter whose environment was read, if one was
    amd: bool = False  # the log shows an AMD GPU or a ROCm build, and no NVIDIA GPU
    jetson: bool = False
    wsl: bool = False  # its driver is then that of Windows
    system: dict[str, str] = {}  # `cuda` (the toolkit, as 11.6), `cudnn`, `gcc` (its major) and `glibc`

    @property
    def may_be_windows(self) -> bool:
        if self.platform:
            return self.platform == WINDOWS
        return not (self.site_packages or "").startswith("/")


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
