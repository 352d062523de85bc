"""A group's `from`: the packages of a project's own files, beside those of the group's axes."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from gpumatrix.errors import BadInput
from gpumatrix.files import file_digest
from gpumatrix.formatting import join_with_and, shown_address
from gpumatrix.locks import addresses
from gpumatrix.matrix import sources, values
from gpumatrix.matrix.axes import Axes, version_of
from gpumatrix.matrix.section import Section
from gpumatrix.model.families import TORCH, family_of, on_torch_index
from gpumatrix.model.stack import AUTO, Project, Source, Stack
from gpumatrix.model.target import title_of
from gpumatrix.projects import conda
from gpumatrix.projects.dependencies import (
    Dependencies,
    Dependency,
    IndexKind,
    specifiers_by_name,
    without_label,
)
from gpumatrix.projects.formats import Format
from gpumatrix.projects.read import DependencyFile, read_project
from gpumatrix.verdicts.nvidia import is_nvidia, is_toolkit_wheel
from gpumatrix.verdicts.requirements import exact_version
from gpumatrix.verdicts.torch_builds import backend_of, cuda_of, line_of
from gpumatrix.verdicts.versions import local_label, public

_KEY = "from"


class ProjectFiles:
    """The files are read once for each Python, since their markers depend on it."""

    def __init__(self, group: Section, axes: Axes, platform: str) -> None:
        self._group = group
        self._platform = platform
        self._axes = axes.keys() - {"python", "cuda"}
        self._warned: set[str] = set()
        self._read: dict[str, tuple[Dependencies, dict[str, Dependency]]] = {}
        folder = group.mistakes.path.parent
        files = group.each(_KEY, lambda text: DependencyFile.parse(text.replace("\\", "/"), folder))
        for python in map(version_of, axes["python"]):
            try:
                self._read[python] = self._read_files(files, python)
            except BadInput as error:
                self._complain(error)

    def _read_files(
        self, files: Iterable[DependencyFile], python: str
    ) -> tuple[Dependencies, dict[str, Dependency]]:
        found = Dependencies(python, self._platform)
        for file in files:
            path = Path(os.path.normpath(file.path))
            if not path.exists():
                raise BadInput(f"there is no file {path}. The path starts at the matrix file's folder.")
            kind = read_project(replace(file, path=path), found)
            if kind in (Format.DOCKERFILE, Format.COLLECT_ENV):
                raise BadInput(f"{path} is {kind}, which only `check` reads. Name a list of dependencies.")
        for omission in found.left_out:
            self._warn(f"{omission.message}; {omission.fix}" if omission.fix else omission.message)
        found.wanted = self._as_wheels(found.wanted)
        merged = found.merged()
        if files and not merged:
            raise BadInput(f"it lists no package for Python {python} on {title_of(self._platform)}.")
        return found, merged

    def _as_wheels(self, wanted: list[Dependency]) -> list[Dependency]:
        """An image holds no conda, so each of conda's packages becomes the wheel of the same release."""
        kept, converted, dropped = [], [], []
        for dependency in wanted:
            if dependency.conda is None:
                kept.append(dependency)
            elif name := conda.name_of_wheel(dependency.name):
                kept.append(replace(dependency, name=name, conda=None))
                converted.append(name)
            elif dependency.name not in self._axes:
                dropped.append(dependency.name)
        if converted:
            self._warn(f"the stack has wheels of {join_with_and(converted)} in place of conda's builds")
        if dropped:
            self._warn(
                f"no wheel is known to match conda's {join_with_and(dropped, limit=100)}; "
                'that is left out, unless you give it under "packages" or "system-packages"'
            )
        return kept

    def add_to(self, stack: Stack) -> Stack:
        """The stack that the axes give, with the project's packages added."""
        if stack.python not in self._read:
            return stack  # The mistake has been reported.
        found, merged = self._read[stack.python]
        merger = _Merger(stack, found, self._group, self._axes)
        try:
            stack = merger.merge(merged)
        except BadInput as error:
            self._complain(error)
        for message in merger.warnings:
            self._warn(message)
        return stack

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._group.warn(_KEY, f"{message}.")

    def _complain(self, error: BadInput) -> None:
        for problem in error.problems:
            self._group.complain(_KEY, f'"{_KEY}" in {self._group.title}: {problem}')


@dataclass
class _Merger:
    """Puts one stack's declaration together. Nothing here may depend on this machine, or the id would."""

    stack: Stack
    found: Dependencies
    group: Section
    axes: Collection[str]
    warnings: list[str] = field(default_factory=list)
    packages: dict[str, str] = field(default_factory=dict)
    ranges: dict[str, str] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)

    def merge(self, merged: dict[str, Dependency]) -> Stack:
        wanted = self._with_torchs_index(self._installable(merged))
        cuda = self._cuda(wanted.get(TORCH))
        replaced = self._replaced(wanted)
        wanted = {name: self._without_pytorchs_index(dependency) for name, dependency in wanted.items()}
        locked = {name: _exact(each) or AUTO for name, each in wanted.items() if each.is_locked}
        may_move = not replaced.isdisjoint(locked)
        if TORCH in replaced:
            wanted = self._released_from_torch(wanted)
        if may_move:
            self.warnings.append(
                f"where the group replaces the lock's {join_with_and(sorted(replaced & locked.keys()))}, "
                "the lock's other versions are kept as far as they fit"
            )

        for name, dependency in wanted.items():
            if name in self.axes:
                self._keep_source(dependency)
            elif dependency.is_direct or dependency.address or dependency.index or name == TORCH:
                self._declare(
                    replace(dependency, specifier="") if may_move and name in locked else dependency
                )
        extras = {name: each.extras for name, each in wanted.items() if each.extras}
        project = replace(
            self._indexes(),
            locked={name: locked[name] for name in sorted(locked.keys() & wanted.keys())},
            may_move=may_move,
            overrides=self._limits(self.found.overrides, replaced),
        )
        ranges = self._limits(self.found.constraints, replaced) | self.ranges | self.stack.ranges
        return replace(
            self.stack,
            cuda=cuda,
            packages=self.packages | self.stack.packages,
            sources=dict(sorted((self.sources | self.stack.sources).items())),
            ranges=dict(sorted(ranges.items())),
            extras=dict(sorted((extras | self.stack.extras).items())),
            project=project,
        )

    def _installable(self, merged: dict[str, Dependency]) -> dict[str, Dependency]:
        """By name, and without what a stack has no way to hold."""
        given = {source.git for source in self.stack.sources.values()}
        wanted = {}
        for dependency in merged.values():
            address = dependency.address or ""
            if address.startswith("git+") and not dependency.name:
                repository = _git_source(address).git or ""
                if repository in given:
                    continue
                # Only the source itself knows its name. Locking says so if this guess is wrong.
                name = canonicalize_name(re.split("[/:]", repository.rstrip("/"))[-1].removesuffix(".git"))
                dependency = replace(dependency, name=name)
            elif address and not (
                address.startswith("git+") or dependency.is_wheel or dependency.name in self.axes
            ):
                self.warnings.append(
                    f"{dependency.shown_source} is left out, with whatever a setup.py there asks for; "
                    'give code under "files", or a wheel or a repository under "packages"'
                )
                continue
            wanted[dependency.name] = dependency
        return wanted

    def _with_torchs_index(self, wanted: dict[str, Dependency]) -> dict[str, Dependency]:
        """Where an index of PyTorch's is there for all packages, give it to those that it builds."""
        label = local_label(_exact(wanted[TORCH])) if TORCH in wanted else ""
        chosen = None
        for index in self.found.indexes:
            backend = addresses.backend_in(index.address)
            wins = index.kind in (IndexKind.DEFAULT, IndexKind.FIRST) or backend == label
            if backend and wins and index.kind is not IndexKind.LINKS:
                chosen = index.address
        has_other_indexes = any(addresses.backend_in(index.address) for index in self.found.indexes)
        if has_other_indexes and (TORCH in self.axes or any(each.brings_torch for each in wanted.values())):
            wanted = {TORCH: Dependency(TORCH), **wanted}
        for name in on_torch_index():
            if chosen and name in wanted and not (wanted[name].index or wanted[name].address):
                wanted[name] = replace(wanted[name], index=chosen)
        return wanted

    def _cuda(self, torch: Dependency | None) -> str | None:
        if self.stack.cuda or "cuda" in self.group or local_label(self.stack.packages.get(TORCH, "")):
            return self.stack.cuda
        if torch is None or TORCH in self.stack.sources or not _is_from_pytorch(torch):
            return None
        return cuda_of(_build(torch))

    def _replaced(self, wanted: dict[str, Dependency]) -> set[str]:
        """The packages for which the axes ask something that the files do not allow."""
        replaced = set()
        for name in wanted.keys() & set(self.axes):
            version = self.stack.packages.get(name, AUTO)
            allowed = SpecifierSet(without_label(wanted[name].specifier))
            fits = not allowed if version == AUTO else allowed.contains(public(version), prereleases=True)
            if wanted[name].address or not fits:
                replaced.add(name)
        if TORCH in self.axes and TORCH not in wanted:
            replaced.add(TORCH)
        if TORCH in wanted and (build := self._build_of_the_axes()):
            line = line_of(_exact(wanted[TORCH]) or "0")
            if build != (_build(wanted[TORCH]) or (line.default if line else build)):
                replaced.add(TORCH)
        return replaced

    def _build_of_the_axes(self) -> str:
        return (
            backend_of(self.stack.cuda)
            if self.stack.cuda
            else local_label(self.stack.packages.get(TORCH, ""))
        )

    def _without_pytorchs_index(self, dependency: Dependency) -> Dependency:
        """A stack's `cuda` chooses the builds of torch and its companions, in that index's place."""
        name, label = dependency.name, local_label(_exact(dependency))
        plain = replace(dependency, specifier=without_label(dependency.specifier), index=None)
        if dependency.address:
            return dependency
        if name not in on_torch_index():
            # That index also has copies of other packages, such as triton and NVIDIA's.
            is_a_copy = dependency.index and addresses.is_pytorchs_own(dependency.index) and not label
            return plain if is_a_copy else dependency
        if "cuda" in self.group or self._build_of_the_axes():
            return plain
        if not _is_from_pytorch(dependency):
            return dependency
        if name != TORCH or cuda_of(_build(dependency)) or not _build(dependency):
            return plain
        if _build(dependency) == "cpu" and _exact(dependency):
            return replace(plain, specifier=f"{plain.specifier}+cpu")
        return dependency

    def _released_from_torch(self, wanted: dict[str, Dependency]) -> dict[str, Dependency]:
        """The versions that were chosen to suit the file's torch cannot stand beside another."""
        kept, released = {}, []
        for name, dependency in wanted.items():
            is_free = name == TORCH or name in self.axes or dependency.address or not dependency.specifier
            if not is_free and _comes_with_torch(name):
                released.append(name)
            elif not is_free and (name in on_torch_index() or name.startswith("cuda-")):
                released.append(name)
                kept[name] = replace(dependency, specifier="")
            else:
                kept[name] = dependency
        if released:
            names = join_with_and(sorted(released, key=is_nvidia))
            self.warnings.append(
                f"with another torch than the file's, the versions of {names} follow that torch"
            )
        return kept

    def _keep_source(self, dependency: Dependency) -> None:
        """An axis chooses the version, and the file still says which index has it."""
        name = dependency.name
        if dependency.index and name in self.stack.packages and "://" in dependency.index:
            self.sources[name] = Source(index=sources.index_address(dependency.index))
        elif name == TORCH and _build(dependency) == "cpu" and self.stack.packages[name] != AUTO:
            self.stack = replace(
                self.stack, packages={**self.stack.packages, name: f"{self.stack.packages[name]}+cpu"}
            )

    def _declare(self, dependency: Dependency) -> None:
        name, version = dependency.name, _exact(dependency)
        try:
            values.distribution_name(name)
            source = self._source(dependency)
            if version:
                version = values.package_version(version)
        except BadInput as error:
            raise BadInput(f"{name}: {error}") from error
        if source:
            self.sources[name] = source
        self.packages[name] = version or AUTO
        if dependency.specifier and not version:
            self.ranges[name] = str(SpecifierSet(dependency.specifier))

    def _source(self, dependency: Dependency) -> Source | None:
        address = dependency.address
        if address is None and dependency.index and "://" not in dependency.index:
            self.warnings.append(f"{dependency.name} comes from the default index, not {dependency.index}")
        elif address is None and dependency.index and not addresses.is_the_public_index(dependency.index):
            return Source(index=sources.index_address(dependency.index))
        if address is None or addresses.is_on_the_default_index(address):
            return None
        if not dependency.is_wheel:
            return _git_source(address)
        if dependency.path is None:
            return Source(wheel=sources.wheel_address(dependency.name, address))
        if not dependency.path.is_file():
            raise BadInput(f"there is no file {dependency.path}.")
        path = Path(os.path.relpath(dependency.path, self.group.mistakes.path.parent)).as_posix()
        return Source(wheel=(sources.wheel_named(dependency.name, path), file_digest(dependency.path)))

    def _indexes(self) -> Project:
        project = Project()
        for index in self.found.indexes:
            address, is_pytorchs = index.address, addresses.has_pytorchs_builds(index.address)
            if is_pytorchs and index.kind in (IndexKind.DEFAULT, IndexKind.FIRST):
                continue  # torch and its companions have it already
            if addresses.is_pytorchs_own(address):
                if "cuda" not in self.group:
                    project = replace(project, torch_backend=addresses.backend_in(address))
            elif index.kind is IndexKind.LINKS or "://" not in address:
                self.warnings.append(
                    f"the files at {shown_address(address)} are not searched; "
                    'give each that the project needs as {wheel: ADDRESS} under "packages"'
                )
            elif addresses.is_the_public_index(address):
                continue
            elif index.kind is IndexKind.DEFAULT:
                project = replace(project, default_index=sources.index_address(address))
            else:
                indexes = tuple(dict.fromkeys((*project.indexes, sources.index_address(address))))
                project = replace(project, indexes=indexes, first_index_wins=index.kind is IndexKind.FIRST)
        return project

    def _limits(self, dependencies: list[Dependency], replaced: set[str]) -> dict[str, str]:
        limits = {}
        for name, specifier in sorted(specifiers_by_name(dependencies).items()):
            follows_torch = TORCH in replaced and (_comes_with_torch(name) or name in on_torch_index())
            if name not in self.axes and not follows_torch:
                limits[name] = str(SpecifierSet(without_label(specifier)))
        return limits


def _exact(dependency: Dependency) -> str:
    return exact_version(SpecifierSet(dependency.specifier)) or ""


def _build(dependency: Dependency) -> str:
    """`cu126`, from its label or from its index. Empty for the default build."""
    return local_label(_exact(dependency)) or addresses.backend_in(dependency.index or "") or ""


def _is_from_pytorch(dependency: Dependency) -> bool:
    return not dependency.address and (
        dependency.index is None or addresses.is_pytorchs_own(dependency.index)
    )


def _comes_with_torch(name: str) -> bool:
    return is_toolkit_wheel(name) or family_of(name).comes_with == TORCH


def _git_source(address: str) -> Source:
    """From pip's `git+https://HOST/PATH@REF#subdirectory=FOLDER`."""
    address, _, fragment = address.partition("#")
    path = urlsplit(address).path if "://" in address else address.partition(":")[2]
    ref = path.partition("@")[2]
    folder = parse_qs(fragment).get("subdirectory", [""])[0]
    return Source(
        git=sources.git_address(address.removesuffix(f"@{ref}") if ref else address),
        ref=sources.git_ref(ref) if ref else None,
        subdirectory=sources.subdirectory(folder) if folder else None,
    )
