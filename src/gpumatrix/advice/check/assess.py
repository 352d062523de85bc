"""The facts of the versions that `check` was asked about, and their evaluation."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace
from packaging.requirements import Requirement

from gpumatrix.advice.check import extras
from gpumatrix.advice.check.builds import unidentified_builds
from gpumatrix.advice.check.question import Question
from gpumatrix.advice.check.resolve import (
    caps_for_pins,
    exact_pin,
    specifier_of,
    with_requirements,
)
from gpumatrix.facts.pins import facts_from_pins, not_built_for_python
from gpumatrix.formatting import join_with_and
from gpumatrix.model.facts import StackFacts, WheelFacts
from gpumatrix.model.families import TORCH, family_of, is_described, is_plain
from gpumatrix.model.stack import AUTO, CPU
from gpumatrix.model.verdict import Assumption, Cause, ComponentFinding, Finding, Severity, Status
from gpumatrix.verdicts.components import family_in, using
from gpumatrix.verdicts.evaluate import Evaluation, evaluate
from gpumatrix.verdicts.implicit_requirements import deciding_requirements
from gpumatrix.verdicts.nvidia import TOOLKIT, is_nvidia
from gpumatrix.verdicts.torch_builds import missing_build
from gpumatrix.verdicts.versions import Releases, local_label, release_of, violates

Observation = Finding | ComponentFinding | Assumption


@dataclass(frozen=True)
class Assessment:
    facts: StackFacts
    evaluation: Evaluation
    judged: dict[str, str]  # the pins that were judged, with the version that each one means
    # NVIDIA's wheels that no pin brings and that the verdict takes as installed: name -> requirement.
    libraries_to_add: dict[str, str]

    @property
    def works(self) -> bool:
        return self.evaluation.status is Status.EXPECTED

    @property
    def rejected(self) -> bool:
        return self.evaluation.status is Status.INCOMPATIBLE

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the verdict takes for granted about the machine, apart from `libraries_to_add`."""
        conditions = []
        for note, condition in self.evaluation.prediction.assumptions.items():
            if note in self.evaluation.findings:
                conditions.append(condition)
        return tuple(dict.fromkeys(conditions))

    def findings_about(self, distribution: str) -> list[Finding]:
        findings = []
        for finding, components in self.evaluation.prediction.components.items():
            if family_of(distribution).name in map(family_in, components):
                findings.append(finding)
        return findings

    def runs_through_ptx(self, distribution: str) -> bool:
        return any(finding.is_ptx_note for finding in self.findings_about(distribution))


def is_known(name: str, catalog: Releases) -> bool:
    return bool(catalog.versions(name)) or is_described(name)


def assess(
    versions: Mapping[str, str], question: Question, catalog: Releases, *, came_along: Collection[str] = ()
) -> Assessment:
    """`came_along` are the pins that are listed only because another one installed them."""
    if question.assessor:
        return question.assessor(versions, question, came_along)
    target = question.target
    versions, question, findings = _with_what_they_bring(versions, question, catalog)
    other_builds = unidentified_builds(versions, question, catalog)
    archs = () if target.gpu == CPU else (target.gpu,)
    facts, additions = facts_from_pins(
        versions, question.python, catalog, platform=target.platform, archs=archs, unidentified=other_builds
    )
    facts = _without_harmless_unread(facts, came_along, question, catalog)

    findings += question.from_the_installer
    findings += never_built(versions, question, catalog)
    findings += _nvidia_pins_that_break_a_package(versions, question)
    findings += _ranges_above_a_cap(versions, question)
    findings += dict.fromkeys(other_builds.values())
    if target.gpu != CPU:
        findings += _operators_without_cuda(facts)
    judged = {}
    for wheel in facts.wheels:
        if wheel.name in versions and (is_known(wheel.name, catalog) or is_nvidia(wheel.name)):
            judged[wheel.name] = wheel.version
    if target.gpu == CPU and not judged and not facts.unread:
        findings.append(_open_question("none of these pins is known"))
    facts = replace(facts, named=facts.named.difference(came_along), findings=(*findings, *facts.findings))
    libraries_to_add = {}
    if target.gpu != CPU:
        libraries_to_add = {Requirement(each.requirement).name: each.requirement for each in additions}
    return Assessment(facts, evaluate(facts, target), judged, libraries_to_add)


def _ranges_above_a_cap(versions: Mapping[str, str], question: Question) -> Iterator[Finding]:
    """An exact pin is left to the families' rules, which say more."""
    for name, cap in caps_for_pins(versions, question).items():
        own = specifier_of(question.pins[name])
        if own and not exact_pin(question.pins[name]) and (own & cap).is_unsatisfiable():
            message = f"no release of {name}{own} works in this stack, which needs {name}{cap}"
            yield Finding(Cause.VERSION_CONFLICT, Severity.ERROR, message, fix=f"use {name}{cap}")


def _open_question(message: str, fix: str = "") -> Finding:
    return Finding(Cause.UNKNOWN, Severity.WARNING, message, fix=fix)


def _with_what_they_bring(
    versions: Mapping[str, str], question: Question, catalog: Releases
) -> tuple[dict[str, str], Question, list[Observation]]:
    """The versions with their requirements, the question with all extras, and what is wrong with those."""
    resolution = with_requirements(versions, question, catalog)
    question = replace(question, extras=dict(resolution.extras))
    findings: list[Observation] = list(extras.conflicts(resolution.versions, question, catalog))
    missing = extras.missing_gpu_extras(resolution.versions, question, catalog)
    if missing and question.target.gpu != CPU:
        # People often leave the extra out when they say what they have. What fails with it fails either way.
        with_extras = dict(question.extras)
        for name, extra in missing.items():
            with_extras[name] = (*question.extras.get(name, ()), extra)
            pin = extras.installable_pin(name, resolution.versions[name], extra, question, catalog)
            findings.append(_about_a_missing_extra(name, extra, pin))
        resolution = with_requirements(versions, replace(question, extras=with_extras), catalog)
        question = replace(question, extras=dict(resolution.extras))
    findings += extras.unpublished_parts(resolution.versions, question, catalog)
    complete = resolution.versions | extras.nvidia_wheels(resolution.versions, question, catalog)
    complete.pop(TOOLKIT, None)  # it holds nothing, and its extras have just been followed
    return complete, question, findings


def _about_a_missing_extra(name: str, extra: str, pin: str) -> Finding | Assumption:
    """A package that would quietly compute on the CPU must not get a yes. Any other fails at once."""
    message = f"without an extra such as [{extra}], {name} has no GPU code"
    if family_of(name).falls_back_to_cpu:
        return _open_question(message, fix=f'install "{pin}", and ask about that')
    note = ComponentFinding(Cause.CPU_BUILD, Severity.NOTE, message, "", f'install "{pin}"', using(name))
    return Assumption(f"it is installed as {name}[{extra}]", note)


def _without_harmless_unread(
    facts: StackFacts, came_along: Collection[str], question: Question, catalog: Releases
) -> StackFacts:
    """A plain package, or one that only rules speak of, leaves nothing open by being unread."""
    wheels, unread = list(facts.wheels), {}
    for name, version in facts.unread.items():
        # An uncatalogued part, such as flashinfer-cubin, is judged through its main distribution.
        family = family_of(name)
        belongs_to_the_stack = any(distribution in facts.versions for distribution in family.distributions)
        is_known_by_rules = name in family.parts and belongs_to_the_stack and not catalog.versions(name)
        is_for_an_optional_feature = name in came_along and not (is_nvidia(name) or family.comes_with)
        has_no_say = is_plain(name, question.extras.get(name, ())) or name in question.from_conda
        if is_known_by_rules or is_for_an_optional_feature or has_no_say:
            wheels.append(WheelFacts(name, version, metadata_only=True))
        else:
            unread[name] = version
    return replace(facts, wheels=tuple(wheels), unread=unread)


def _binary_only(versions: Mapping[str, str]) -> list[str]:
    """The distributions that have no usable sdist."""
    return sorted(
        (name for name in versions if family_of(name).entries), key=lambda name: family_of(name).order
    )


def common_pythons(versions: Mapping[str, str], catalog: Releases) -> tuple[str, ...] | None:
    """The Pythons that all the packages without a usable sdist have wheels for. None means any."""
    common = None
    for name in _binary_only(versions):
        wheel = release_of(catalog, name, versions[name])
        if wheel and wheel.pythons:
            common = tuple(python for python in wheel.pythons if common is None or python in common)
    return common


def never_built(pins: Mapping[str, str], question: Question, catalog: Releases) -> Iterator[Finding]:
    if TORCH in pins and (finding := missing_build(pins[TORCH], local_label(pins[TORCH]))):
        yield finding
    yield from not_built_for_python(catalog, pins, question.python)
    if question.python is None and common_pythons(pins, catalog) == ():
        titles = (f"{name} {pins[name]}" for name in _binary_only(pins))
        yield Finding(
            Cause.VERSION_CONFLICT, Severity.ERROR, f"no one Python has wheels of {join_with_and(titles)}"
        )


def _nvidia_pins_that_break_a_package(versions: Mapping[str, str], question: Question) -> Iterator[Finding]:
    """A rule cannot say this, since it would also reject the release that we chose in place of a pin."""
    for text in deciding_requirements(versions):
        requirement = Requirement(text)
        pinned = exact_pin(question.pins.get(requirement.name, AUTO))
        if pinned and is_nvidia(requirement.name) and violates(pinned, requirement.specifier):
            message = f"these pins need {text}, and this stack has {requirement.name} {pinned}"
            yield Finding(Cause.VERSION_CONFLICT, Severity.ERROR, message, fix=f"use {text}")


def _operators_without_cuda(facts: StackFacts) -> Iterator[Observation]:
    """A companion's build without CUDA, beside a torch that has it."""
    if not any(wheel.name == TORCH and wheel.cuda for wheel in facts.wheels):
        return
    for wheel in facts.wheels:
        operators = family_of(wheel.name).gpu_operators
        if not operators or not wheel.declared or wheel.cuda:
            continue
        message = f"{wheel.title} is a build without CUDA, so {operators} fail on the GPU"
        fix = "install it from the same index as torch"
        finding = ComponentFinding(Cause.CPU_BUILD, Severity.ERROR, message, "", fix, using(wheel.name))
        if local_label(wheel.version):
            yield finding
        else:
            # People often give the label of torch alone, although both came from its index.
            condition = f"{wheel.name} is from the same index as torch"
            yield Assumption(condition, replace(finding, severity=Severity.WARNING))
