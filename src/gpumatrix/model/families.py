"""Package families: all that gpumatrix knows about one package, from `data/families/NAME.toml`.

docs/families.md explains each field for those who write such a file.
"""

from collections.abc import Iterable
from functools import cache
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpumatrix.files import DATA, read_data
from gpumatrix.model.verdict import Cause, DriverRange, Severity

# Code may name this one package, because its builds decide which CUDA a stack has and where files come from.
TORCH = "torch"

_LAST = 1000


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """A library that is certain to be loaded. Links are followed from it."""

    file: str  # a glob
    except_: str = msgspec.field(name="except", default="")
    gpu: bool = False  # it is loaded only to compute on a GPU
    opens: tuple[str, ...] = ()  # the run-time loads that it cannot do without
    versions: str = ""  # the releases for which this holds


class Kernels(Struct, frozen=True, forbid_unknown_fields=True):
    """A library that must have code for the GPU."""

    file: str  # a glob
    gpus: tuple[int, int] = (0, 999)  # the compute capabilities on which the package uses it
    versions: str = ""


class Feature(Struct, frozen=True, forbid_unknown_fields=True):
    """Something that the package is useful without, such as torch's FFT."""

    name: str
    files: tuple[str, ...] = ()  # globs for the libraries that must have code for the GPU


class Variants(Struct, frozen=True, forbid_unknown_fields=True):
    """A library that a wheel holds once for each CUDA. It loads the one for torch's."""

    prefix: str  # what stands before the CUDA version in the file's name
    nearest_since: str  # from this release on, another minor of the same major will do


class Rule(Struct, frozen=True, forbid_unknown_fields=True, cache_hash=True):
    """Something that binaries cannot say."""

    when: tuple[tuple[str, str], ...]  # distributions, each with a range of versions
    affects: tuple[str, ...]  # components
    message: str
    source: str
    cause: Cause = Cause.VERSION_CONFLICT
    severity: Severity = Severity.ERROR
    fix: str = ""
    gpus: tuple[int, int] | None = None
    platform: str = ""
    python: str = ""
    torch_builds: tuple[str, ...] = ()
    other_cuda: Literal["major", "minor", ""] = ""
    other_version: bool = False
    unless: tuple[str, ...] = ()
    unbuilt: bool = False
    unlabelled: bool = False
    drivers: DriverRange | None = None
    needs: str = ""
    caps: str = ""  # a distribution of `when`, whose releases from the start of its range on are refused


class Family(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    distributions: tuple[str, ...] = ()
    cpu_distribution: str | None = None
    parts: tuple[str, ...] = ()

    # What its binaries mean.
    entries: tuple[Entry, ...] = ()
    kernels: tuple[Kernels, ...] = ()
    features: tuple[Feature, ...] = ()
    variants: Variants | None = None
    rules_cover: str | None = None
    kernels_are_optional: bool = False
    models_choose_kernels: bool = False
    libraries_are_optional: bool = False
    same_on_windows: bool = False
    compiles_kernels: bool = False
    builds_extensions: bool = False
    falls_back_to_cpu: bool = False
    toolkit_is_inferred: bool = False
    gpu_operators: str = ""
    host_library: bool = False
    rules: tuple[Rule, ...] = ()

    # What its own probe needs and shows.
    probed_in: tuple[str, ...] = ()
    probe_is_partial: bool = False

    # How it is installed.
    brings_torch: bool = False
    comes_with: str | None = None
    computes_with: tuple[str, ...] = ()
    gpu_extras: tuple[str, ...] = ()
    fits_one_torch: bool = False
    builds_on_torch_index: Literal["all", "those-with-cuda", "some", "none"] = "none"
    strict_requirements: bool = False

    # How it is ordered and suggested.
    order: int = _LAST
    newest_order: int | None = None
    search_order: int | None = None
    follows_torch: bool = False
    removable: bool = False

    @property
    def computes(self) -> bool:
        """Whether it runs on a GPU by itself, and so decides whether a stack works there."""
        return self.has_kernels or self.compiles_kernels

    @property
    def has_kernels(self) -> bool:
        """Whether it brings kernels that decide, be they read or known from its rules."""
        return bool(self.kernels) or self.rules_cover is not None


def _read_family(name: str) -> Family:
    fields = read_data(f"families/{name}.toml")
    rules = []
    for rule in fields.pop("rule", ()):
        rules.append({"affects": [name], **rule, "when": list(rule["when"].items())})
    kernels = []
    for library in fields.get("kernels", ()):
        kernels.append({"file": library} if isinstance(library, str) else library)
    fields = {"distributions": [name], **fields, "name": name, "rules": rules, "kernels": kernels}
    return msgspec.convert(fields, Family)


@cache
def all_families() -> tuple[Family, ...]:
    families = [_read_family(path.stem) for path in (DATA / "families").glob("*.toml")]
    return tuple(sorted(families, key=lambda family: (family.order, family.name)))


@cache
def _by_distribution() -> dict[str, Family]:
    families = {}
    for family in all_families():
        for distribution in family.distributions:
            families[distribution] = family
        for part in family.parts:
            families[part] = replace(family, entries=(), kernels=(), rules_cover=None)
        if family.cpu_distribution:
            # The CPU build shares the family's name and rules, and has none of its GPU libraries.
            families[family.cpu_distribution] = Family(family.name, host_library=True)
    return families


@cache
def family_of(distribution: str) -> Family:
    """A distribution that no file describes is a family of its own, of which nothing is known."""
    return _by_distribution().get(distribution) or Family(distribution)


def is_described(distribution: str) -> bool:
    return distribution in _by_distribution()


@cache
def _plain_packages() -> dict[str, list[str]]:
    """After each name come the GPU packages that it needs, and in brackets the extras that are not plain."""
    packages = {}
    for line in (DATA / "plain_packages.txt").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            name, *words = line.split()
            packages[name] = words
    return packages


def is_plain(distribution: str, extras: Iterable[str] = ()) -> bool:
    """Whether it is known to hold no CUDA code, and to cap no package that does."""
    words = _plain_packages().get(distribution)
    return words is not None and not any(f"[{extra.lower().replace('_', '-')}]" in words for extra in extras)


def gpu_packages_behind(plain_distribution: str) -> list[str]:
    """`torch` for `accelerate`."""
    return [word for word in _plain_packages().get(plain_distribution, ()) if not word.startswith("[")]


@cache
def gpu_build_of(distribution: str) -> str | None:
    """`onnxruntime-gpu` for `onnxruntime`; None unless the distribution is a family's CPU build."""
    for family in all_families():
        if family.cpu_distribution == distribution:
            return family.distributions[0]
    return None


@cache
def on_torch_index() -> tuple[str, ...]:
    """The distributions of which PyTorch's index has a build for each CUDA, torch first."""
    families = _by_distribution()
    return tuple(name for name in families if families[name].builds_on_torch_index != "none")
