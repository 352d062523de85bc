"""What a dependency file asks for, in the same terms whatever its format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpumatrix.errors import BadInput
from gpumatrix.formatting import join_choices, quoted, shown_address
from gpumatrix.model.families import TORCH, family_of, gpu_packages_behind
from gpumatrix.verdicts.requirements import marker_environment

MAX_BYTES = 20_000_000
_MAX_PROBLEMS = 10
# Where no Python is named, markers are read for the first of these that the file allows.
_PYTHONS = ("3.11", "3.12", "3.10", "3.13", "3.14", "3.9", "3.15", "3.8", "3.7", "3.6")
_WHEEL = re.compile(r"(?:^|[/\\\s])([A-Za-z0-9][\w.]*)-(\d[\w.+!]*)-[\w.-]+\.whl(?:$|[#?\s;])")


class CondaBuild(Enum):
    """How much is known of a package that conda installs."""

    LIKE_THE_WHEEL = auto()
    HARMLESS = auto()  # it does not compute on a GPU
    UNKNOWN = auto()


class Dependency(Struct, frozen=True):
    name: str  # canonical; empty where an address does not tell it
    specifier: str = ""
    extras: tuple[str, ...] = ()
    address: str | None = None  # of a wheel, a repository or a folder; it may hold credentials
    path: Path | None = None  # where that address is, if it is on this machine
    index: str | None = None  # it comes from there alone. The name of a build, such as `cu126`, counts too.
    conda: CondaBuild | None = None
    is_locked: bool = False  # it is from a lock, which also lists all that it needs
    is_direct: bool = True  # False where a lock holds it only because another package needs it

    @property
    def is_wheel(self) -> bool:
        return _WHEEL.search(unquote(self.address or "")) is not None

    @property
    def shown_source(self) -> str:
        """Its address without credentials. Alone, the `.` of `-e .` would read as punctuation."""
        address = shown_address(self.address or "")
        if not self.name and re.fullmatch(r"[./\\]+", address):
            return f'the local project "{address}"'
        return address

    @property
    def brings_torch(self) -> bool:
        return family_of(self.name).brings_torch or TORCH in gpu_packages_behind(self.name)

    @property
    def brings_gpu_code(self) -> bool:
        family = family_of(self.name)
        return bool(family.computes or family.brings_torch or gpu_packages_behind(self.name))


def at_address(address: str, folder: Path, name: str = "", extras: Iterable[str] = ()) -> Dependency:
    """A path or URL. A wheel's file name tells its name and version; nothing else does."""
    specifier = ""
    if wheel := _WHEEL.search(unquote(address)):
        name, specifier = name or wheel[1], f"=={wheel[2]}"
    elif egg := re.search(r"[#&]egg=([\w.-]+)", address):
        name = name or egg[1]
    path = None if re.match(r"[a-z+]+://|[\w+]+@", address) else folder / address
    return Dependency(canonicalize_name(name), specifier, tuple(sorted(extras)), address, path)


def from_requirement(requirement: Requirement, folder: Path) -> Dependency:
    if requirement.url:
        return at_address(requirement.url, folder, requirement.name, requirement.extras)
    name = canonicalize_name(requirement.name)
    return Dependency(name, str(requirement.specifier), tuple(sorted(requirement.extras)))


class IndexKind(Enum):
    DEFAULT = auto()  # it replaces the default index
    FIRST = auto()  # a package that it has comes from there, as with uv and Poetry
    EXTRA = auto()  # the best version of all indexes wins, as with pip
    LINKS = auto()  # a page or a folder of files, used in the same way


class Index(Struct, frozen=True):
    """An index that is searched for every package."""

    address: str  # it may hold credentials
    kind: IndexKind


class Omission(Struct, frozen=True):
    """Something that a file says and that was not taken up."""

    message: str
    fix: str = ""
    # A short name for it, if it may install any package. It then leaves a verdict open.
    unread: str = ""


@dataclass
class Dependencies:
    """What files ask for on one Python and platform. The readers fill it in."""

    python: str | None
    platform: str
    wanted: list[Dependency] = field(default_factory=list)
    constraints: list[Dependency] = field(default_factory=list)  # they hold if the package is installed
    overrides: list[Dependency] = field(default_factory=list)  # they replace what other packages ask for
    indexes: list[Index] = field(default_factory=list)
    left_out: list[Omission] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    pythons: tuple[str, ...] = _PYTHONS  # those that the files allow, the likeliest first
    optional: list[str] = field(default_factory=list)  # the extras and dependency groups on offer
    is_under_conda: bool = False
    # A report of an environment also says what machine it was made on.
    gpus: list[str] = field(default_factory=list)
    driver: str | None = None
    reported_platform: str | None = None
    visited: set[tuple[Path, str]] = field(default_factory=set)  # files and folders may refer to each other

    @property
    def environment(self) -> dict[str, str]:
        return {**marker_environment(self.python or self.pythons[0], self.platform), "extra": ""}

    def applies(self, marker: Marker | str | None) -> bool:
        """Raises ValueError or KeyError for a marker that is not valid."""
        if isinstance(marker, str):
            marker = Marker(marker)
        return marker is None or marker.evaluate(self.environment)

    def require_python(self, path: Path, specifier: str) -> None:
        """Call this before any of the file's markers are read."""
        allowed = SpecifierSet(specifier)
        if self.python and not _allows(allowed, self.python):
            raise BadInput(
                f"{path}: is for Python {specifier}, not {self.python}. Choose a Python in that range."
            )
        pythons = tuple(python for python in self.pythons if _allows(allowed, python))
        if not pythons and not self.python:
            raise BadInput(f"{path}: is for Python {specifier}, which gpumatrix or another file rules out.")
        self.pythons = pythons or self.pythons
        if len(pythons) == 1:
            self.python = self.python or pythons[0]

    def choose(self, path: Path, chosen: Iterable[str], offered: Iterable[str]) -> None:
        """Record a file's extras and groups, and refuse a choice that is not among them."""
        names = list(dict.fromkeys(map(canonicalize_name, offered)))
        self.optional += names
        for name in chosen:
            if name not in names:
                advice = f"It has {join_choices(names)}." if names else "It has none."
                raise BadInput(f"{path}: has no extra or dependency group {quoted(name)}. {advice}")

    def add(self, other: "Dependencies") -> None:
        self.wanted += other.wanted
        self.constraints += other.constraints
        self.overrides += other.overrides
        self.indexes += other.indexes
        self.left_out += other.left_out
        self.problems += other.problems
        self.python, self.pythons = other.python, other.pythons
        self.is_under_conda |= other.is_under_conda
        self.gpus += other.gpus
        self.driver = self.driver or other.driver
        self.reported_platform = self.reported_platform or other.reported_platform

    def empty(self) -> "Dependencies":
        """A new collector for the same Python and platform."""
        return Dependencies(self.python, self.platform, pythons=self.pythons)

    def merged(self) -> dict[str, Dependency]:
        """One dependency for each package, within its constraints. Raises BadInput with every problem.

        One without a name stands under its address.
        """
        limits = specifiers_by_name(self.constraints)
        overrides = specifiers_by_name(self.overrides)
        by_name: dict[str, list[Dependency]] = {}
        for dependency in self.wanted:
            by_name.setdefault(dependency.name or dependency.address or "", []).append(dependency)
        problems = list(self.problems)
        merged = {}
        for name, mentions in by_name.items():
            parts = [mention.specifier for mention in mentions]
            if name in overrides and not any(mention.is_locked for mention in mentions):
                parts = [overrides[name]]
            parts = list(dict.fromkeys(filter(None, (*parts, limits.get(name)))))
            if _contradictory(SpecifierSet(",".join(parts))):
                problems.append(f"{name} is pinned to {' and to '.join(parts)}. Keep one of them.")
            merged[name] = _combined(mentions, ",".join(parts))
        if len(problems) > _MAX_PROBLEMS:
            problems[_MAX_PROBLEMS:] = [f"... and {len(problems) - _MAX_PROBLEMS} more."]
        if problems:
            raise BadInput(*problems)
        return merged


def specifiers_by_name(dependencies: Iterable[Dependency]) -> dict[str, str]:
    parts: dict[str, list[str]] = {}
    for dependency in dependencies:
        if dependency.name and dependency.specifier:
            parts.setdefault(dependency.name, []).append(dependency.specifier)
    return {name: ",".join(dict.fromkeys(specifiers)) for name, specifiers in parts.items()}


def without_label(specifier: str) -> str:
    """`==2.8.0` for `==2.8.0+cu126`."""
    return re.sub(r"\+[\w.]+", "", specifier)


def _combined(mentions: list[Dependency], specifier: str) -> Dependency:
    """The first mention that says where the package comes from decides that."""
    extras: set[str] = set()
    for mention in mentions:
        extras.update(mention.extras)
    origin = max(mentions, key=lambda each: (bool(each.address), bool(each.index), bool(each.conda)))
    return Dependency(
        origin.name,
        specifier,
        tuple(sorted(extras)),
        origin.address,
        origin.path,
        origin.index,
        origin.conda,
        is_locked=any(mention.is_locked for mention in mentions),
        is_direct=any(mention.is_direct for mention in mentions),
    )


def _allows(specifier: SpecifierSet, python: str) -> bool:
    """A minor release is allowed if any of its patch releases is."""
    if python.count(".") == 2:
        return specifier.contains(python)
    return not (specifier & SpecifierSet(f"=={python}.*")).is_unsatisfiable()


def _contradictory(specifier: SpecifierSet) -> bool:
    exact = [clause.version for clause in specifier if clause.operator == "==" and "*" not in clause.version]
    return bool(exact) and not any(specifier.contains(version, prereleases=True) for version in exact)
