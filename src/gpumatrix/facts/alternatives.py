"""Fixes that name a version: the nearest catalogued release which lacks the fault that was found."""

from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from gpumatrix.facts.pins import facts_from_pins
from gpumatrix.model.facts import StackFacts
from gpumatrix.model.families import TORCH, family_of
from gpumatrix.model.target import LINUX_ARM, Target
from gpumatrix.model.verdict import Finding, Severity
from gpumatrix.verdicts.components import family_in, is_whole_package
from gpumatrix.verdicts.evaluate import Evaluation
from gpumatrix.verdicts.judge import judge
from gpumatrix.verdicts.rules import warns_of_the_gpu
from gpumatrix.verdicts.torch_builds import builds_of_torch
from gpumatrix.verdicts.versions import Releases, by_distance, installable, local_label, same_version


def with_named_versions(
    evaluation: Evaluation, facts: StackFacts, target: Target, catalog: Releases
) -> tuple[Finding, ...]:
    """The evaluation's findings. Where the cure is another release of a package, the fix says which."""
    findings = []
    for finding in evaluation.findings:
        name = evaluation.prediction.culprits.get(finding)
        if name and catalog.versions(name):
            torch = None if name == TORCH else facts.versions.get(TORCH)
            finding = replace(
                finding, fix=_fix(name, facts.versions[name], torch, facts.python, target, catalog)
            )
        findings.append(finding)
    return tuple(findings)


@lru_cache(maxsize=4096)
def _fix(
    name: str, own: str, torch: str | None, python: str | None, target: Target, catalog: Releases
) -> str:
    """It keeps the stack's torch and Python if any release allows that."""
    for kept_torch, kept_python in dict.fromkeys([(torch, python), (None, python), (None, None)]):
        candidates = list(_candidates(name, own, kept_python, target, catalog))
        # The release that was found at fault is still a cure if it is torch that has to change.
        if kept_torch == torch:
            candidates = [version for version in candidates if not same_version(version, own)]
        if version := _best(name, candidates, kept_torch, target, catalog):
            lost_torch = torch if kept_torch != torch else None
            return _advice(name, version, lost_torch, python != kept_python, target, catalog)
    releases = catalog.versions(name)
    where = f"{target.gpu} with an Arm processor" if target.platform == LINUX_ARM else target.gpu
    return f"no release of {name} from {releases[0]} to {releases[-1]} is expected to work on {where}"


def _best(
    name: str, candidates: list[str], torch: str | None, target: Target, catalog: Releases
) -> str | None:
    """The first sound release, and if possible one that no rule of its own warns of on this GPU."""
    first_sound = None
    for version in candidates:
        is_warned_of = warns_of_the_gpu({name: version}, target)
        if first_sound and is_warned_of:
            continue
        if _is_sound(name, version, torch, target, catalog):
            if not is_warned_of:
                return version
            first_sound = version
    return first_sound


def _advice(
    name: str, version: str, lost_torch: str | None, loses_python: bool, target: Target, catalog: Releases
) -> str:
    advice = f"use {name} {version}"
    if lost_torch:
        for torch in _candidates(TORCH, lost_torch, None, target, catalog):
            if _is_sound(TORCH, torch, None, target, catalog) and _is_sound(
                name, version, torch, target, catalog
            ):
                advice += f" with torch {torch}"
                break
    return f"{advice}, on another Python" if loses_python else advice


def _candidates(name: str, own: str, python: str | None, target: Target, catalog: Releases) -> Iterator[str]:
    for version in by_distance([wheel.version for wheel in installable(catalog, name, python)], own):
        if name == TORCH:
            yield from builds_of_torch(version, target, local_label(own))
        else:
            yield version


@lru_cache(maxsize=16384)
def _is_sound(name: str, version: str, torch: str | None, target: Target, catalog: Releases) -> bool:
    """Whether nothing speaks against the package as a whole. torch must also have native code."""
    pins = {name: version, TORCH: torch} if torch else {name: version}
    facts, _ = facts_from_pins(pins, None, catalog, platform=target.platform, archs=(target.gpu,))
    family = family_of(name).name
    for finding, components in judge(facts, target).components.items():
        is_about_it = any(family_in(each) == family and is_whole_package(each) for each in components)
        if is_about_it and (
            finding.severity is Severity.ERROR
            or finding.is_open_question
            or (name == TORCH and finding.is_ptx_note)
        ):
            return False
    return True
