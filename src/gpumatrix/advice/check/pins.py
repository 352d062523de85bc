"""From arguments and dependency files to the question that `check` answers."""

import re
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from pathlib import Path

from gpumatrix.advice.check.question import Question
from gpumatrix.locks import addresses
from gpumatrix.model.families import TORCH, on_torch_index
from gpumatrix.model.target import Target
from gpumatrix.model.verdict import Cause, Finding, Severity
from gpumatrix.projects.dependencies import (
    CondaBuild,
    Dependencies,
    Dependency,
    Index,
    IndexKind,
    specifiers_by_name,
)
from gpumatrix.projects.read import DependencyFile, follow_local_projects, read_project
from gpumatrix.projects.requirements import plain_text, read_line
from gpumatrix.verdicts.nvidia import is_nvidia

UNKNOWN_BUILD = "@ conda"

_VERSION_ALONE = re.compile(r"\d+\.\d[\w.+]*")
_NOT_DISTRIBUTIONS = {
    "pytorch": "the distribution is named torch",
    "python": "give the Python with --python",
    "cuda": "CUDA comes with a build of torch, such as torch==2.8.0+cu126",
}
_FILE = re.compile(r"(?!-).*(\.(txt|in|lock|yml|yaml|toml)(\[.*\])?|(Docker|Container)file[\w.-]*)")


class Pins:
    """Collects pins, and reports all mistakes together."""

    def __init__(self, python: str | None, platform: str, chosen: Sequence[str] = ()) -> None:
        """`chosen` are extras and dependency groups, for each file that is named without any."""
        self.found = Dependencies(python, platform)
        self._chosen = ",".join(chosen)

    def add_arguments(self, arguments: Sequence[str]) -> None:
        words = _rejoined(plain_text(argument).strip() for argument in arguments)
        for name in filter(_FILE.fullmatch, words):
            self.add_file(Path(name))
        typed = self.found.empty()
        for argument in filterfalse(_FILE.fullmatch, words):
            name = re.split(r"[^\w.-]", argument, maxsplit=1)[0].lower()
            if name in _NOT_DISTRIBUTIONS:
                typed.problems.append(f'argument "{argument[:80]}": {_NOT_DISTRIBUTIONS[name]}.')
            else:
                read_line(argument, "argument", Path(), typed)
        follow_local_projects(typed)
        self.found.add(typed)

    def add_index(self, address: str, *, only: bool) -> None:
        """`only`: it replaces PyPI."""
        if address:
            self.found.indexes.append(Index(address, IndexKind.DEFAULT if only else IndexKind.EXTRA))

    def add_file(self, path: Path) -> None:
        file = DependencyFile.parse(str(path))
        if file.chosen is None and self._chosen:
            file = DependencyFile.parse(f"{path}[{self._chosen}]")
        read_project(file, self.found, guess_extra=True)

    def result(self) -> dict[str, str]:
        """The pins, in the form of `Question.pins`."""
        return self._pins(self.found.merged())

    def question(self, target: Target) -> Question:
        found, merged = self.found, self.found.merged()
        backend, backend_only = self._backend(merged)
        named = [dependency for dependency in merged.values() if dependency.name]
        searched = [index.address for index in found.indexes if _is_another_index(index.address)]
        notes = [Finding(Cause.UNKNOWN, Severity.NOTE, each.message, fix=each.fix) for each in found.left_out]
        return Question(
            target,
            found.python,
            self._pins(merged),
            backend,
            backend_only,
            extras={each.name: each.extras for each in named if each.extras},
            addresses={each.name: _location(each) for each in named if _may_be_any_build(each)},
            other_indexes=tuple(dict.fromkeys(searched)),
            own_indexes={
                each.name: each.index for each in named if each.index and _is_another_index(each.index)
            },
            from_the_default_index=_companions_from_the_default_index(merged, found),
            from_conda=frozenset(each.name for each in named if each.conda is CondaBuild.HARMLESS),
            constraints=specifiers_by_name(found.constraints),
            overrides=specifiers_by_name(found.overrides),
            is_a_lock=bool(named) and all(each.is_locked for each in named),
            pythons=found.pythons,
            notes=tuple(dict.fromkeys(notes)),
        )

    def _pins(self, merged: dict[str, Dependency]) -> dict[str, str]:
        pins = {}
        for dependency in merged.values():
            address = dependency.shown_source
            if address and not dependency.is_wheel:
                pins[dependency.name or address] = f"@ {address}"
            elif dependency.conda is CondaBuild.UNKNOWN:
                pins[dependency.name] = _unknown_build(dependency.specifier)
            else:
                pins[dependency.name] = dependency.specifier
        # A limit on torch also holds where torch only comes with another package.
        limits = specifiers_by_name(self.found.constraints) | specifiers_by_name(self.found.overrides)
        if TORCH in limits and any(each.brings_torch for each in merged.values()):
            pins.setdefault(TORCH, limits[TORCH])
        for omission in self.found.left_out:
            if omission.unread:
                pins[omission.unread] = f"@ {omission.unread}"
        if self.found.is_under_conda and not self._backend(merged)[0]:
            return _with_unknown_build(pins)
        return pins

    def _backend(self, merged: dict[str, Dependency]) -> tuple[str | None, bool]:
        """The build of torch that an index selects, and whether no other index competes with that one."""
        if TORCH in merged and (own := addresses.backend_in(merged[TORCH].index or "")):
            return own, True
        backend, only = None, False
        for index in self.found.indexes:
            wins = index.kind in (IndexKind.DEFAULT, IndexKind.FIRST)
            if (build := addresses.backend_in(index.address)) and (wins or not only):
                backend, only = build, wins
        return backend, only


def _is_another_index(address: str) -> bool:
    """Whether it may hold builds that the catalog has not read."""
    if addresses.has_pytorchs_builds(address):
        return False
    return not (addresses.is_this_machines_index(address) or addresses.is_the_public_index(address))


def _location(wheel: Dependency) -> str:
    return str(wheel.path if wheel.path and wheel.path.exists() else wheel.address)


def _may_be_any_build(dependency: Dependency) -> bool:
    address = dependency.address or ""
    is_known = addresses.is_on_the_default_index(address) or "pytorch" in address.rpartition("/")[0]
    return dependency.is_wheel and not is_known


def _companions_from_the_default_index(merged: dict[str, Dependency], found: Dependencies) -> frozenset[str]:
    """Where an index is given for torch alone, its companions do not follow it there."""
    torch = merged.get(TORCH)
    is_for_all = any(addresses.backend_in(index.address) for index in found.indexes)
    if torch is None or torch.index is None or torch.conda or is_for_all:
        return frozenset()
    return frozenset(name for name in on_torch_index() if name in merged and not merged[name].index)


def _unknown_build(specifier: str) -> str:
    return f"{UNKNOWN_BUILD} {specifier.removeprefix('==')}".strip()


def _with_unknown_build(pins: dict[str, str]) -> dict[str, str]:
    """Beside conda's packages, a plain torch is PyPI's only if NVIDIA's wheels came with it."""
    has_cudnn = any(is_nvidia(name) and "cudnn" in name for name in pins)
    if has_cudnn or not re.fullmatch(r"==[^+,]+", pins.get(TORCH, "")):
        return pins
    unknown = {}
    for name in on_torch_index():
        if name in pins and "+" not in pins[name]:
            unknown[name] = _unknown_build(pins[name])
    return pins | unknown


def _rejoined(arguments: Iterable[str]) -> list[str]:
    """Unquoted, `torch 2.8.0` and `torch == 2.8.0` arrive in pieces."""
    joined: list[str] = []
    for argument in arguments:
        if joined and (_VERSION_ALONE.fullmatch(argument) or argument.startswith(("==", "~=", "!="))):
            joined[-1] += f" {argument}"
        else:
            joined.append(argument)
    return joined
