"""Applying the families' rules, which hold what binaries cannot say."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache, lru_cache

from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from gpumatrix.model.facts import Host, StackFacts
from gpumatrix.model.families import TORCH, Rule, all_families, family_of, is_described
from gpumatrix.model.stack import AUTO, CPU, gpu_order
from gpumatrix.model.target import Target
from gpumatrix.model.verdict import Assumption, Cause, ComponentFinding, Constraint, DriverLimit, Severity
from gpumatrix.verdicts.components import is_whole_package
from gpumatrix.verdicts.drivers import built_for
from gpumatrix.verdicts.hosts import all_software
from gpumatrix.verdicts.versions import local_label, numbers, public, same_version, within

# A rule that fits a stack, and for each key of its `when` the distribution and the version that fit it.
Found = tuple[tuple[str, str], ...]
Match = tuple[Rule, Found]

_OPEN_QUESTION = (Cause.UNKNOWN, Severity.WARNING)


@lru_cache(maxsize=256)
def _rules_about(distributions: frozenset[str]) -> tuple[Rule, ...]:
    """The rules of these distributions' families. No other rule can fit."""
    present = {family_of(name).name for name in distributions}
    rules: list[Rule] = []
    for family in all_families():
        if family.name in present:
            rules += family.rules
    return tuple(rules)


def matching(facts: StackFacts, platform: str) -> list[Match]:
    """The rules that fit a stack on some gpu."""
    matches = []
    described = frozenset(filter(is_described, facts.versions))
    for rule in _rules_about(described):
        if not platform.startswith(rule.platform):
            continue
        found = _distributions_in(rule, facts.versions)
        if found and _other_conditions_hold(rule, found, facts):
            matches.append((rule, found))
    return matches


def _distributions_in(rule: Rule, versions: Mapping[str, str]) -> Found | None:
    found = []
    for pattern, span in rule.when:
        names = [pattern]
        if "*" in pattern:
            names = [name for name in versions if fnmatchcase(name, pattern)]
        for name in names:
            if name in versions and _is_in(versions[name], span):
                found.append((name, versions[name]))
                break
        else:
            return None
    return tuple(found)


def _is_in(version: str, span: str) -> bool:
    """Only `===` tells a release from its post-releases."""
    if span.startswith("==="):
        return public(version) == span.removeprefix("===")
    return not span or within(version, span)


def _other_conditions_hold(rule: Rule, found: Found, facts: StackFacts) -> bool:
    cudas = {}
    if rule.torch_builds or rule.other_cuda:
        for wheel in facts.wheels:
            if cuda := built_for(wheel):
                cudas[wheel.name] = cuda
    first_name, first_version = found[0]
    if any(name in facts.versions for name in rule.unless):
        return False
    if rule.python and not (facts.python and within(facts.python, rule.python)):
        return False
    if rule.torch_builds and cudas.get(TORCH) not in rule.torch_builds:
        return False
    if rule.unlabelled and local_label(first_version):
        return False
    if rule.unbuilt:
        is_read = any(wheel.name == first_name and wheel.libraries for wheel in facts.wheels)
        if is_read or local_label(first_version):
            return False
    if rule.other_version and all(same_version(public(first_version), public(other)) for _, other in found):
        return False
    if rule.other_cuda:
        length = 1 if rule.other_cuda == "major" else 2
        toolkits = set()
        for name, _ in found:
            if name in cudas:
                toolkits.add(numbers(cudas[name])[:length])
        return len(toolkits) > 1
    return True


def speak_against(versions: Mapping[str, str], target: Target) -> bool:
    """Whether a rule rejects or doubts these versions whatever else the stack holds. It reads no library."""
    facts = StackFacts(None, unread=dict(versions))
    for rule, _ in matching(facts, target.platform):
        is_unconditional = not (rule.unless or rule.needs or rule.drivers or rule.unbuilt or rule.unlabelled)
        is_of_a_whole_package = all(map(is_whole_package, rule.affects))
        is_serious = rule.severity is Severity.ERROR or (rule.cause, rule.severity) == _OPEN_QUESTION
        if is_unconditional and is_of_a_whole_package and is_serious and _holds_on(rule, target.gpu):
            return True
    return False


def warns_of_the_gpu(versions: Mapping[str, str], target: Target) -> bool:
    """Whether a rule warns that one of these packages, as a whole, was not built for the GPU."""
    for rule, _ in matching(StackFacts(None, unread=dict(versions)), target.platform):
        is_such_a_warning = (rule.cause, rule.severity) == (Cause.ARCH_NOT_BUILT, Severity.WARNING)
        if is_such_a_warning and all(map(is_whole_package, rule.affects)) and _holds_on(rule, target.gpu):
            return True
    return False


def missing_caps(versions: Mapping[str, str], ranges: Mapping[str, SpecifierSet]) -> dict[str, str]:
    """For each of the ranges that admits a release which refuses these versions, the bound that it lacks."""
    missing: dict[str, str] = {}
    for below, rule in _caps():
        if rule.caps not in ranges or rule.caps in missing:
            continue
        others = [(name, span) for name, span in rule.when if name != rule.caps]
        applies = all(name in versions and _is_in(versions[name], span) for name, span in others)
        if applies and not (ranges[rule.caps] & f">={below}").is_unsatisfiable():
            missing[rule.caps] = f"<{below}"
    return missing


@cache
def _caps() -> list[tuple[str, Rule]]:
    """The rules that cap a distribution, each after the first release that it refuses, lowest first."""
    caps = []
    for family in all_families():
        for rule in family.rules:
            if rule.caps:
                refused = SpecifierSet(dict(rule.when)[rule.caps])
                (first,) = (clause.version for clause in refused if clause.operator == ">=")
                caps.append((first, rule))
    return sorted(caps, key=lambda cap: numbers(cap[0]))


def _holds_on(rule: Rule, gpu: str) -> bool:
    return rule.gpus is None or (gpu != CPU and rule.gpus[0] <= gpu_order(gpu) <= rule.gpus[1])


def constraints(matches: list[Match], gpu: str, host: Host) -> Iterator[Constraint]:
    for rule, found in matches:
        if _holds_on(rule, gpu) and rule.needs not in host.has:
            yield _constraint(rule, found, gpu, host)


@lru_cache(maxsize=4096)
def _constraint(rule: Rule, found: Found, gpu: str, host: Host) -> Constraint:
    placeholders = {"gpu": gpu}
    for (pattern, _), (name, version) in zip(rule.when, found, strict=True):
        placeholders[pattern] = name if version == AUTO else f"{name} {version}"
    message = rule.message.format_map(placeholders)
    if rule.drivers:
        return DriverLimit(rule.drivers, message, rule.affects)
    fix = rule.fix.format_map(placeholders)
    finding = ComponentFinding(
        rule.cause, rule.severity, message, f"source: {rule.source}", fix, rule.affects
    )
    return _given_the_host(finding, rule.needs, host) if rule.needs else finding


def _given_the_host(finding: ComponentFinding, needed: str, host: Host) -> Constraint:
    """The finding holds only on a host without that software."""
    software = all_software()[needed]
    fix = "; or ".join(filter(None, (finding.fix, software.fix)))
    if needed not in host.lacks:
        return Assumption(software.condition, replace(finding, severity=Severity.NOTE, fix=fix))
    if host.complete and finding.severity is Severity.ERROR:
        return replace(finding, message=f"{finding.message}, and {host.name} has no {needed}", fix=fix)
    message = f"{finding.message}, and {host.name} is not known to have {needed}"
    return replace(finding, cause=Cause.UNKNOWN, severity=Severity.WARNING, message=message, fix=fix)
