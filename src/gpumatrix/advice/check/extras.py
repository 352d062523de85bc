"""What the extras of a pin add to a stack, as in `onnxruntime-gpu[cuda,cudnn]`."""

from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement

from gpumatrix.advice.check.question import Question
from gpumatrix.advice.check.resolve import installable_versions
from gpumatrix.facts.pins import build_of, facts_from_pins
from gpumatrix.model.families import TORCH, family_of
from gpumatrix.model.stack import AUTO
from gpumatrix.model.target import LINUX, LINUX_ARM
from gpumatrix.model.verdict import Cause, Finding, Severity
from gpumatrix.verdicts.nvidia import cuda_files, dropped_since, is_nvidia, is_toolkit_wheel
from gpumatrix.verdicts.requirements import exact_version, needs
from gpumatrix.verdicts.versions import Releases, numbers, release_of, violates


def _added(
    name: str, version: str, extra: str, question: Question, catalog: Releases
) -> dict[str, Requirement] | None:
    """None where the release's requirements are not known."""
    wheel = release_of(catalog, name, version)
    if wheel is None:
        return None
    plain = needs(wheel.requires, question.python, question.target.platform)
    full = needs(wheel.requires, question.python, question.target.platform, frozenset((extra,)))
    return {other: needed for other, needed in full.items() if plain.get(other) != needed}


def offered(name: str, version: str, question: Question, catalog: Releases) -> tuple[str, ...]:
    """Those of the user's extras that this release has."""
    asked = question.extras.get(name, ())
    return tuple(extra for extra in asked if _added(name, version, extra, question, catalog))


def _requirements(
    versions: Mapping[str, str], question: Question, catalog: Releases
) -> Iterator[tuple[str, str, Requirement]]:
    """Who asks, for which distribution, and what; only for those that are judged."""
    for name, extra in _asked_extras(versions, question):
        added = _added(name, versions[name], extra, question, catalog) or {}
        for other, needed in added.items():
            # Only the Linux wheels of NVIDIA's libraries have been read.
            is_on_linux = question.target.platform in (LINUX, LINUX_ARM)
            is_judged = is_on_linux if is_nvidia(other) else catalog.versions(other)
            if is_judged:
                yield f"{name}[{extra}] {versions[name]}", other, needed


def _asked_extras(versions: Mapping[str, str], question: Question) -> Iterator[tuple[str, str]]:
    for name, extras in question.extras.items():
        if name in versions:
            for extra in extras:
                yield name, extra


def _pinned_by_torch(versions: Mapping[str, str], question: Question, catalog: Releases) -> dict[str, str]:
    platform = question.target.platform
    if TORCH not in versions or not (torch := build_of(catalog, TORCH, versions[TORCH], platform)):
        return {}
    needed = needs(torch.requires, question.python, platform)
    return {name: version for name in needed if (version := exact_version(needed[name].specifier))}


def nvidia_wheels(versions: Mapping[str, str], question: Question, catalog: Releases) -> dict[str, str]:
    """The releases of NVIDIA's wheels that an installer would add for the extras."""
    found: dict[str, str] = {}
    of_torch = _torch_brings(versions, question, catalog) if question.extras else set()
    for _, name, needed in _requirements(versions, question, catalog):
        if not is_toolkit_wheel(name) or name in versions or name in found:
            continue
        # torch's own copy stays. Where only older releases have the GPU, the answer asks for a pin instead.
        if name in of_torch or dropped_since(name, question.target.gpu):
            continue
        releases = needed.specifier.filter(installable_versions(name, question, catalog))
        found[name] = exact_version(needed.specifier) or next(releases, AUTO)
    return found


def missing_gpu_extras(versions: Mapping[str, str], question: Question, catalog: Releases) -> dict[str, str]:
    """For each pin such as `jax`, whose GPU code only an extra brings, the extra that it lacks."""
    missing = {}
    for name, version in versions.items():
        family = family_of(name)
        has_gpu_code = any(distribution in versions for distribution in family.distributions)
        has_the_extra = any(extra in family.gpu_extras for extra in offered(name, version, question, catalog))
        is_catalogued = release_of(catalog, name, version) is not None
        if (
            family.gpu_extras
            and name == family.name
            and is_catalogued
            and not (has_gpu_code or has_the_extra)
        ):
            missing[name] = gpu_extra(name, version, question, catalog)
    return missing


def gpu_extra(name: str, version: str, question: Question, catalog: Releases) -> str:
    """The one that brings the most of what the user has pinned. Among equals it is the usual one."""

    def pinned_among(extra: str) -> int:
        added = _added(name, version, extra, question, catalog) or {}
        return len(added.keys() & question.pins.keys())

    return max(family_of(name).gpu_extras, key=pinned_among)


def _newer_than_its_part(
    name: str, version: str, extra: str, question: Question, catalog: Releases
) -> str | None:
    """The part of its family, such as jax's plugin, whose known releases are all too old for this extra."""
    for other, needed in (_added(name, version, extra, question, catalog) or {}).items():
        releases = catalog.versions(other)
        is_a_part = family_of(other).name == family_of(name).name
        if is_a_part and releases and (needed.specifier & f"<={releases[-1]}").is_unsatisfiable():
            return other
    return None


def installable_pin(name: str, version: str, extra: str, question: Question, catalog: Releases) -> str:
    """The pin with this extra, or an earlier one where a jax was published before its plugin."""
    if version == AUTO:
        return f"{name}[{extra}]"
    if not _newer_than_its_part(name, version, extra, question, catalog):
        return f"{name}[{extra}]=={version}"
    for earlier in installable_versions(name, question, catalog):
        if not _newer_than_its_part(name, earlier, extra, question, catalog):
            return f"{name}[{extra}]=={earlier}"
    return f"{name}[{extra}]"


def unpublished_parts(
    versions: Mapping[str, str], question: Question, catalog: Releases
) -> Iterator[Finding]:
    """The part may have been published since the catalog was made, so this only leaves the answer open."""
    for name, extra in _asked_extras(versions, question):
        part = _newer_than_its_part(name, versions[name], extra, question, catalog)
        if part and versions.get(part, AUTO) == AUTO:
            newest = catalog.versions(part)[-1]
            asker = f"{name}[{extra}] {versions[name]}"
            message = f"{asker} needs a newer {part} than {newest}, the last that is known"
            fix = f'install "{installable_pin(name, versions[name], extra, question, catalog)}"'
            yield Finding(Cause.UNKNOWN, Severity.WARNING, message, fix=fix)


def _torch_brings(versions: Mapping[str, str], question: Question, catalog: Releases) -> set[str]:
    if TORCH not in versions:
        return set()
    torch = {TORCH: versions[TORCH]}
    facts, additions = facts_from_pins(torch, question.python, catalog, platform=question.target.platform)
    brought = facts.versions.keys() - {Requirement(addition.requirement).name for addition in additions}
    for wheel in facts.wheels:
        if wheel.name == TORCH and wheel.declared and wheel.cuda:
            brought.update(
                cuda_files(numbers(wheel.cuda)[0]).values()
            )  # it stands in for the wheels that it pins
    return brought


def conflicts(versions: Mapping[str, str], question: Question, catalog: Releases) -> Iterator[Finding]:
    """Requirements of extras that an installer could not meet beside the other pins."""
    refused = set()  # one conflict for each extra is enough, where a dozen of NVIDIA's wheels would differ
    for asker, name, needed in _requirements(versions, question, catalog):
        version = versions.get(name) or _pinned_by_torch(versions, question, catalog).get(name, "")
        if asker not in refused and violates(version, needed.specifier):
            refused.add(asker)
            holder = "this stack has" if name in versions else f"{TORCH} {versions[TORCH]} requires"
            message = f"{asker} requires {name}{needed.specifier}, and {holder} {name} {version}"
            fix = f"leave out the extra, or use releases that agree on {name}"
            yield Finding(Cause.VERSION_CONFLICT, Severity.ERROR, message, fix=fix)


def idle(versions: Mapping[str, str], question: Question, catalog: Releases) -> Iterator[Finding]:
    for name, extra in _asked_extras(versions, question):
        if _added(name, versions[name], extra, question, catalog) == {}:
            message = f"the extra [{extra}] adds nothing to {name} {versions[name]}"
            yield Finding(Cause.UNKNOWN, Severity.NOTE, message)
