"""From pins and ranges to the versions that an installer would pick from the catalog."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from gpumatrix.advice.check.question import Question
from gpumatrix.model.families import (
    TORCH,
    family_of,
    gpu_build_of,
    gpu_packages_behind,
    is_described,
    is_plain,
    on_torch_index,
)
from gpumatrix.model.stack import AUTO
from gpumatrix.model.target import LINUX
from gpumatrix.verdicts.nvidia import TOOLKIT, is_nvidia
from gpumatrix.verdicts.requirements import exact_version, is_followed_by, needs, required_torch
from gpumatrix.verdicts.rules import missing_caps
from gpumatrix.verdicts.torch_builds import companion_may_lack_build, cuda_of, line_of, with_build_label
from gpumatrix.verdicts.versions import (
    Releases,
    installable,
    local_label,
    release_of,
    same_version,
    satisfies,
    violates,
)

Extras = Mapping[str, tuple[str, ...]]  # by distribution


@dataclass(frozen=True)
class Resolution:
    versions: dict[str, str]  # `auto` where it cannot be told
    extras: Extras  # the user's, and those that they ask for in turn


@lru_cache(maxsize=1024)
def specifier_of(pin: str) -> SpecifierSet | None:
    """None for an address, and for anything else that names no versions."""
    if pin == AUTO:
        return SpecifierSet()
    try:
        return SpecifierSet(f"=={pin}" if pin[:1].isdigit() else pin)
    except InvalidSpecifier:
        return None


def caps_for_pins(versions: Mapping[str, str], question: Question) -> dict[str, str]:
    """The upper bounds that the user's other pins need beside these versions, and lack."""
    ranges = {name: specifier_of(pin) or SpecifierSet() for name, pin in question.pins.items()}
    return missing_caps(versions, ranges)


def exact_pin(pin: str) -> str | None:
    specifier = specifier_of(pin)
    return None if specifier is None else exact_version(specifier)


def requirements_of(
    name: str, version: str, question: Question, catalog: Releases
) -> Mapping[str, Requirement]:
    """With the extras that the question asks of it. Empty for a release that the catalog lacks."""
    extras = question.extras.get(name, ())
    return _requirements_of(name, version, extras, question.python, question.target.platform, catalog)


@lru_cache(maxsize=8192)
def _requirements_of(
    name: str, version: str, extras: tuple[str, ...], python: str | None, platform: str, catalog: Releases
) -> Mapping[str, Requirement]:
    wheel = release_of(catalog, name, version)
    if wheel is None:
        return {}
    asked = frozenset(extras)
    while True:
        requirements = needs(wheel.requires, python, platform, asked)
        # An extra can ask for other extras of the same package.
        nested = requirements[name].extras if name in requirements else set()
        if nested <= asked:
            return requirements
        asked |= nested


def agree(chosen: Mapping[str, str], name: str, version: str, question: Question, catalog: Releases) -> bool:
    """Whether a release and those chosen so far meet each other's requirements."""
    own = requirements_of(name, version, question, catalog)
    for other, other_version in chosen.items():
        theirs = requirements_of(other, other_version, question, catalog)
        if other in own and violates(other_version, own[other].specifier):
            return False
        if name in theirs and violates(version, theirs[name].specifier):
            return False
    return True


def share_their_requirements(
    chosen: Mapping[str, str], name: str, version: str, question: Question, catalog: Releases
) -> bool:
    """Whether a release and those chosen so far can agree on each package that both require."""
    own = requirements_of(name, version, question, catalog)
    for other, other_version in chosen.items():
        theirs = requirements_of(other, other_version, question, catalog)
        for shared in own.keys() & theirs.keys():
            if _exclude_each_other(own[shared].specifier, theirs[shared].specifier):
                return False
    return True


@lru_cache(maxsize=4096)
def _exclude_each_other(first: SpecifierSet, second: SpecifierSet) -> bool:
    return bool(first and second) and (first & second).is_unsatisfiable()


def pinned_by_others(versions: Mapping[str, str], question: Question, catalog: Releases) -> set[str]:
    """The distributions of which one of these releases requires an exact version."""
    pinned = set()
    for name, version in versions.items():
        for other, requirement in requirements_of(name, version, question, catalog).items():
            if exact_version(requirement.specifier):
                pinned.add(other)
    return pinned


def installable_versions(name: str, question: Question, catalog: Releases) -> list[str]:
    """The catalog's releases for the question's Python, newest first."""
    return list(_installable_versions(name, question.python, catalog))


@lru_cache(maxsize=1024)
def _installable_versions(name: str, python: str | None, catalog: Releases) -> tuple[str, ...]:
    if python is None:
        return catalog.versions(name)[::-1]  # no release has to be decoded for this
    return tuple(wheel.version for wheel in installable(catalog, name, python))


def is_chosen_last(name: str) -> bool:
    """Other packages cap a library such as numpy, so it is chosen after them."""
    return family_of(name).host_library and not gpu_build_of(name)


def resolve(question: Question, catalog: Releases) -> dict[str, str]:
    """A version for each pin, and for each package that a pin computes with."""
    exact = {}
    for name, pin in question.pins.items():
        if version := exact_pin(pin):
            exact[name] = version
    versions = _Resolver(question, catalog, question.pins).complete(exact).versions
    if TORCH not in question.pins and (label := _label_of_companions(versions, catalog)):
        versions[TORCH] = with_build_label(TORCH, versions[TORCH], label)
    return _with_backend(versions, question)


def with_requirements(versions: Mapping[str, str], question: Question, catalog: Releases) -> Resolution:
    """These versions, and the packages that they compute with."""
    return _Resolver(question, catalog, {}).complete(dict(versions))


class _Resolver:
    """Takes the newest releases that agree. It goes back only on those that pin others, and on torch."""

    def __init__(self, question: Question, catalog: Releases, ranges: Mapping[str, str]) -> None:
        self._question = question
        self._catalog = catalog
        self._ranges = ranges

    def complete(self, chosen: dict[str, str]) -> Resolution:
        # Where the pins cannot agree, the newest releases stay, and their conflict is the answer.
        versions = self._extend(chosen, must_agree=True) or self._extend(chosen, must_agree=False) or {}
        return Resolution(versions, self._followed(versions)[1])

    def _extend(self, chosen: dict[str, str], *, must_agree: bool) -> dict[str, str] | None:
        """Choose one more package, and then the rest. With `must_agree`, None stands for a dead end."""
        required, _ = self._followed(chosen)
        open_names = {*self._ranges, *required} - chosen.keys()
        if not open_names:
            return chosen
        uncatalogued = {}
        for name in sorted(open_names):
            if not self._catalog.versions(name):
                exact = exact_version(required.get(name, SpecifierSet()))
                uncatalogued[name] = exact or self._question.locked.get(name, AUTO)
        if uncatalogued:
            return self._extend(chosen | uncatalogued, must_agree=must_agree)

        name = min(open_names, key=_choosing_order)
        in_range = self._in_range(name, required.get(name, SpecifierSet()))
        if name in on_torch_index():
            in_range = self._built_like_torch(name, in_range, chosen)
        # A dead end is worth another try only with a package that limits the others.
        can_go_back = name == TORCH or family_of(name).computes_with
        for version in in_range:
            if agree(chosen, name, version, self._question, self._catalog):
                found = self._extend(chosen | {name: version}, must_agree=must_agree)
                if found or not can_go_back:
                    return found
        if must_agree and (in_range or name in required):
            return None
        fallback = next(iter(in_range), None) or self._stand_in(name, required.get(name))
        return self._extend(chosen | {name: fallback}, must_agree=must_agree)

    def _built_like_torch(self, name: str, versions: list[str], chosen: Mapping[str, str]) -> list[str]:
        """The releases of a companion that the index of the chosen torch has, if it has any."""
        backend = _backend_in_use(chosen, self._question)
        if backend is None or name in self._question.from_the_default_index:
            return versions
        built = [
            each for each in versions if not companion_may_lack_build(self._catalog, name, each, backend)
        ]
        return built or versions

    def _stand_in(self, name: str, required: SpecifierSet | None) -> str:
        """The version to judge where no release is in range."""
        if name in self._ranges:
            return next(iter(self._in_range(name, SpecifierSet())), None) or self._last_of_series(name)
        return exact_version(required or SpecifierSet()) or AUTO

    def _last_of_series(self, name: str) -> str:
        """Where no `2.4.*` has a wheel for this Python, judging the last one says so."""
        pin = self._ranges[name]
        is_series = re.fullmatch(r"(==)?\d+\.\d+\.\*", pin)
        if is_series and not (self._question.backend or "").startswith("nightly/"):
            for version in reversed(self._catalog.versions(name)):
                if satisfies(version, "==" + pin.removeprefix("==")):
                    return version
        return AUTO

    def _in_range(self, name: str, required: SpecifierSet) -> list[str]:
        question = self._question
        typed = specifier_of(self._ranges.get(name, AUTO))
        is_nightly = name in on_torch_index() and (question.backend or "").startswith("nightly/")
        if typed is None or is_nightly:
            return []
        versions = []
        for version in installable_versions(name, question, self._catalog):
            if satisfies(version, typed) and satisfies(version, required):
                versions.append(version)
        if name in question.locked:
            versions.sort(key=lambda version: not same_version(version, question.locked[name]))
        if name == TORCH and question.backend_only and question.backend and cuda_of(question.backend):
            return [version for version in versions if _has_build(version, question.backend)] or versions
        return versions

    def _followed(self, chosen: Mapping[str, str]) -> tuple[dict[str, SpecifierSet], Extras]:
        """What the chosen releases require and compute with, and the extras that are asked of each."""
        required: dict[str, SpecifierSet] = {}
        extras = {name: set(asked) for name, asked in self._question.extras.items()}
        python, platform = self._question.python, self._question.target.platform
        pending = list(chosen)
        while pending:
            name = pending.pop()
            for other in gpu_packages_behind(name):
                if not family_of(other).comes_with:
                    required.setdefault(other, SpecifierSet())
            if family_of(name).brings_torch and not self._waits_for_an_extra(name, chosen[name]):
                required.setdefault(TORCH, SpecifierSet())
            requirements = _requirements_that_matter(
                name, chosen[name], frozenset(extras.get(name, ())), python, platform, self._catalog
            )
            for other, requirement in requirements.items():
                required[other] = required.get(other, SpecifierSet()) & requirement.specifier
                if not requirement.extras <= extras.get(other, set()):
                    extras[other] = extras.get(other, set()) | requirement.extras
                    if other in chosen:
                        pending.append(other)
        return required, {name: tuple(sorted(asked)) for name, asked in extras.items()}

    def _waits_for_an_extra(self, name: str, version: str) -> bool:
        """Old releases of sglang bring torch only with an extra, and then say which."""
        return bool(family_of(name).gpu_extras) and name == family_of(name).name and version != AUTO


@lru_cache(maxsize=8192)
def _requirements_that_matter(
    name: str, version: str, extras: frozenset[str], python: str | None, platform: str, catalog: Releases
) -> Mapping[str, Requirement]:
    wheel = release_of(catalog, name, version)
    if wheel is None or is_nvidia(name):
        return {}
    always = needs(wheel.requires, python, platform)
    followed = {}
    for other, requirement in needs(wheel.requires, python, platform, extras).items():
        if _matters(name, other, catalog, comes_from_an_extra=other not in always):
            followed[other] = requirement
    return followed


def _matters(requirer: str, required: str, catalog: Releases, *, comes_from_an_extra: bool) -> bool:
    """Whether a requirement bears on the verdict."""
    if not is_described(requirer) and requirer != TOOLKIT:
        # No family speaks for a package that --resolve has read, so all but its plain requirements count.
        return not is_plain(required) or bool(gpu_packages_behind(required))
    if is_nvidia(required):
        return False  # these are chosen later, to suit torch and the GPU
    if is_followed_by(requirer, required):
        return True
    if not comes_from_an_extra:
        return False
    # deepspeed[sparse_attn] means its triton. The extras of a package such as vllm bring far more.
    is_catalogued = bool(catalog.versions(required))
    return required == TOOLKIT or (is_catalogued and not family_of(requirer).computes_with)


def _choosing_order(name: str) -> tuple[bool, bool, bool, str]:
    """A package such as vllm pins torch, and torch pins its companions."""
    family = family_of(name)
    pins_torch = bool(family.computes_with) and name == family.name
    return not pins_torch, name != TORCH, is_chosen_last(name), name


def _label_of_companions(versions: Mapping[str, str], catalog: Releases) -> str:
    """torchvision 0.19.0+cu118 brings a torch with the same label."""
    for name in on_torch_index():
        wheel = release_of(catalog, name, versions.get(name, ""))
        if wheel and required_torch(wheel):
            return local_label(versions[name])
    return ""


def _has_build(version: str, backend: str) -> bool:
    line = line_of(version)
    return not cuda_of(backend) or (line is not None and backend in line.builds + line.perhaps)


def _with_backend(versions: dict[str, str], question: Question) -> dict[str, str]:
    backend = _backend_in_use(versions, question)
    labelled = {name: with_build_label(name, version, backend) for name, version in versions.items()}
    return labelled | {name: versions[name] for name in question.from_the_default_index & versions.keys()}


def _backend_in_use(versions: Mapping[str, str], question: Question) -> str | None:
    """The build that an installer would take for torch's companions, and for a torch without a label."""
    torch = versions.get(TORCH, "")
    label = local_label(torch)
    backend = (question.backend or "").removeprefix("nightly/")
    # A labelled torch comes from PyTorch's index, and an installer then takes its companions there too.
    # A list of what is installed, which has NVIDIA's wheels in it, means its labels as they stand.
    is_to_be_installed = question.target.platform == LINUX and not any(map(is_nvidia, versions))
    if not backend and is_to_be_installed and (cuda_of(label) or label == "cpu"):
        backend = label
    if not backend or label not in ("", backend):
        return None
    return backend if question.backend_only or _has_build(torch, backend) else None
