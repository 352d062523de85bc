"""Puts the answer together: the verdict, what was not judged, and the suggestion."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpumatrix.advice.check import extras
from gpumatrix.advice.check.assess import Assessment, assess
from gpumatrix.advice.check.blessed import cells_that_ran, from_runs
from gpumatrix.advice.check.pins import UNKNOWN_BUILD
from gpumatrix.advice.check.question import Answer, Question, Suggestion
from gpumatrix.advice.check.resolve import (
    agree,
    caps_for_pins,
    exact_pin,
    installable_versions,
    pinned_by_others,
    resolve,
    with_requirements,
)
from gpumatrix.advice.check.suggestion import nearest_stack, newest_stack
from gpumatrix.catalog.store import load_catalog
from gpumatrix.formatting import join_with_and
from gpumatrix.model.families import TORCH, family_of
from gpumatrix.model.stack import AUTO
from gpumatrix.model.table import Table
from gpumatrix.model.verdict import Cause, Finding, Severity, Status, by_severity
from gpumatrix.verdicts.components import importing
from gpumatrix.verdicts.drivers import first_toolkit
from gpumatrix.verdicts.implicit_requirements import deciding_requirements
from gpumatrix.verdicts.links import stack_cuda
from gpumatrix.verdicts.nvidia import TOOLKIT, dropped_since, is_nvidia
from gpumatrix.verdicts.requirements import for_optional_features, needs
from gpumatrix.verdicts.versions import (
    Releases,
    numbers,
    release_of,
)


def check(question: Question, table: Table | None = None, catalog: Releases | None = None) -> Answer:
    """Offline. `table` supplies blessed stacks, which are preferred as suggestions."""
    return check_each([question], table, catalog)[0]


def check_each(
    questions: Sequence[Question], table: Table | None, catalog: Releases | None = None
) -> list[Answer]:
    """The same pins on several targets. Each answer has the one suggestion, which works on all of them."""
    catalog = catalog or load_catalog()
    targets = [question.target for question in questions]
    if not questions[0].pins and questions[0].is_overview:
        return [_recommend(question, catalog, table)[0] for question in questions]
    if not questions[0].pins:
        return _recommend(structs.replace(questions[0], other_targets=tuple(targets[1:])), catalog, table)
    answers = []
    culprits: dict[Finding, str] = {}
    to_mend = []  # the questions that another choice of versions might answer with a yes
    for question in map(_with_canonical_names, questions):
        versions = resolve(question, catalog)
        came_along = _came_along(versions, question, catalog)
        found = assess(versions, question, catalog, came_along=came_along)
        if found.rejected and (guess := _guess_to_blame(versions, question, catalog)):
            answer = _answer_without_guess(found, guess, versions, came_along, question, catalog, table)
        else:
            answer = _answer(found, versions, came_along, question, catalog, table)
        answers.append(answer)
        culprits.update(found.evaluation.prediction.culprits)
        # Where uv found a conflict that the catalog does not show, a search could only repeat the same pins.
        if found.rejected and set(_errors(found)) != set(question.from_the_installer):
            to_mend.append((question, {name: versions[name] for name in versions if name not in came_along}))
    if not to_mend or questions[0].is_overview:
        return answers

    question, wanted = to_mend[0]
    others = tuple(target for target in targets if target != question.target)
    suggestion = nearest_stack(wanted, structs.replace(question, other_targets=others), catalog, table)
    return [_with_suggestion(answer, suggestion, culprits) for answer in answers]


def _with_suggestion(
    answer: Answer, suggestion: Suggestion | None, culprits: Mapping[Finding, str]
) -> Answer:
    """Where the cure for a fault is another release, its fix names the suggested one."""
    if suggestion is None:
        return answer
    moved = {}
    for pin in suggestion.pins:
        name, _, version = pin.partition("==")
        if version and version != answer.judged.get(name):
            moved[name] = version
    findings = []
    for finding in answer.findings:
        name = culprits.get(finding, "")
        if name in moved:
            with_torch = f" with torch {moved[TORCH]}" if name != TORCH and TORCH in moved else ""
            finding = structs.replace(finding, fix=f"use {name} {moved[name]}{with_torch}")
        findings.append(finding)
    return structs.replace(answer, findings=tuple(findings), suggestion=suggestion)


def _with_first_gpu_extras(versions: Mapping[str, str], question: Question) -> Question:
    with_gpu_extras = {
        name: question.extras.get(name, ()) + family_of(name).gpu_extras[:1] for name in versions
    }
    return structs.replace(question, extras=with_gpu_extras)


def guessed_packages(versions: Mapping[str, str], question: Question, catalog: Releases) -> list[str]:
    """Those that are judged with these versions, and that neither the user nor a release has pinned."""
    question = _with_first_gpu_extras(versions, question)
    complete = with_requirements(versions, question, catalog).versions
    return sorted(complete.keys() - question.pins.keys() - pinned_by_others(complete, question, catalog))


def _guess_to_blame(versions: Mapping[str, str], question: Question, catalog: Releases) -> str | None:
    """A package that nobody pinned, and of which another release would not be rejected.

    We judge its newest release. An installer keeps the one that is installed already, if the pins allow it.
    """
    if question.is_resolved:
        return None
    guessed = guessed_packages(versions, question, catalog)
    question = _with_first_gpu_extras(versions, question)
    for name in guessed:
        if name == TORCH:
            others = [AUTO]  # it stands for all releases, which are too many to try
        else:
            allowed = installable_versions(name, question, catalog)
            others = [version for version in allowed if agree(versions, name, version, question, catalog)]
        for version in others:
            if not assess({**versions, name: version}, question, catalog).rejected:
                return name
    return None


def _answer_without_guess(
    with_newest: Assessment,
    guess: str,
    versions: Mapping[str, str],
    came_along: set[str],
    question: Question,
    catalog: Releases,
    table: Table | None,
) -> Answer:
    """The release of `guess` is left open, and the faults of a fresh install become warnings."""
    left_open = {**versions, guess: AUTO}
    found = assess(left_open, question, catalog, came_along=came_along)
    answer = _answer(found, left_open, came_along, question, catalog, table)
    warnings = []
    for error in _errors(with_newest):
        message = (
            f"a fresh install takes {guess} {with_newest.facts.versions[guess]}, and then {error.message}"
        )
        warnings.append(structs.replace(error, severity=Severity.WARNING, message=message))
    return structs.replace(answer, findings=by_severity((*warnings, *answer.findings)))


def _errors(found: Assessment) -> list[Finding]:
    return [finding for finding in found.evaluation.findings if finding.severity is Severity.ERROR]


def _answer(
    found: Assessment,
    versions: Mapping[str, str],
    came_along: set[str],
    question: Question,
    catalog: Releases,
    table: Table | None,
) -> Answer:
    judged = {name: version for name, version in found.judged.items() if version != AUTO}
    asked_for = {name: version for name, version in judged.items() if name not in came_along}
    findings = (
        *_with_a_way_to_settle(found, question),
        *_libraries_to_add(found, question),
        *_chosen_versions(judged, versions, question),
        *extras.idle(versions, question, catalog),
        *_build_from_conda(question),
        *question.notes,
        *from_runs(cells_that_ran(table, question), asked_for),
    )
    unjudged = tuple(_as_typed(name, pin) for name, pin in question.pins.items() if name not in judged)
    assumes: list[str] = []
    if found.works:
        assumes += _libraries_assumed(found, question.target.gpu)
        assumes += found.assumptions
        for requirement in deciding_requirements(judged):
            if Requirement(requirement).name not in question.pins:
                assumes.append(f"{requirement} is installed")
        for name, cap in caps_for_pins(judged, question).items():
            assumes.append(f"{name}{cap} is installed")
    evaluation = found.evaluation
    return Answer(
        evaluation.status, by_severity(findings), None, unjudged, judged, evaluation.drivers, tuple(assumes)
    )


def _with_a_way_to_settle(found: Assessment, question: Question) -> Iterator[Finding]:
    """That a package has not been read is the one open question about loading it that comes without a fix."""
    for finding in found.evaluation.findings:
        components = found.evaluation.prediction.components.get(finding, ())
        is_about_unread = any(importing(name)[0] in components for name in found.facts.unread)
        if finding.is_open_question and is_about_unread and not (finding.fix or question.is_resolved):
            finding = structs.replace(finding, fix="add --resolve, which downloads and reads what is missing")
        yield finding


def _libraries_assumed(found: Assessment, gpu: str) -> Iterator[str]:
    if not found.libraries_to_add:
        return
    parts = []
    for wheel in found.facts.wheels:
        if wheel.name in found.libraries_to_add and "cudnn" in wheel.name:
            cudnn = f"cuDNN {numbers(wheel.version)[0]}"
            dropped = dropped_since(wheel.name, gpu)
            is_of_this_major = dropped and numbers(dropped)[0] == numbers(wheel.version)[0]
            parts.append(f"{cudnn} before {dropped}" if is_of_this_major else cudnn)
    if len(parts) < len(found.libraries_to_add):
        major = numbers(stack_cuda(found.facts) or "0")[0]
        oldest = first_toolkit(gpu) or ""
        # An early toolkit of that major may not know the GPU.
        parts.insert(
            0, f"CUDA {oldest} or a later {major}.x" if numbers(oldest)[:1] == (major,) else f"CUDA {major}"
        )
    yield f"{join_with_and(parts)} {'is' if len(parts) == 1 else 'are'} installed"


def _with_canonical_names(question: Question) -> Question:
    pins: dict[str, str] = {}
    for name, pin in question.pins.items():
        # A bare address stands in place of its own name, and must stay as it is.
        pins[name if pin.startswith("@") else canonicalize_name(name)] = pin
    return structs.replace(question, pins=pins)


def _build_from_conda(question: Question) -> Iterator[Finding]:
    if question.pins.get(TORCH, "").startswith(UNKNOWN_BUILD):
        yield Finding(
            Cause.UNKNOWN,
            Severity.NOTE,
            "this torch may come from conda, and the file does not say which build it is",
            fix="run `gpumatrix doctor` there, or add the CUDA that torch.version.cuda gives, as in +cu118",
        )


def _as_typed(name: str, pin: str) -> str:
    if pin.startswith("@"):
        return name if pin == f"@ {name}" else f"{name} {pin}"
    return f"{name}=={pin}" if pin[:1].isdigit() else name + pin.removeprefix(AUTO)


def _came_along(versions: Mapping[str, str], question: Question, catalog: Releases) -> set[str]:
    """NVIDIA's wheels. They mark the list of a whole environment, in which much else came along too."""
    names = {name for name in versions if is_nvidia(name) or name == TOOLKIT}
    if not names:
        return names
    for name, version in versions.items():
        if release := release_of(catalog, name, version):
            optional = for_optional_features(
                name, release.requires, question.python, question.target.platform
            )
            names.update(versions.keys() & optional)
    for name, version in versions.items():
        bringer = family_of(name).comes_with
        if bringer is None or bringer not in versions:
            continue
        # A release that asks for none did not bring it. One that the catalog lacks is taken to have done so.
        wheel = release_of(catalog, bringer, versions[bringer])
        is_brought = wheel is None or name in needs(wheel.requires, question.python, question.target.platform)
        if is_brought and agree({bringer: versions[bringer]}, name, version, question, catalog):
            names.add(name)
    return names


def _libraries_to_add(found: Assessment, question: Question) -> Iterator[Finding]:
    requirements, gpu = found.libraries_to_add, question.target.gpu
    if not requirements or found.rejected:
        return
    for name in requirements:
        if since := dropped_since(name, gpu):
            message = f"{name} has no code for {gpu} from {since} on, and is not pinned"
            yield Finding(Cause.ARCH_NOT_BUILT, Severity.WARNING, message, fix=f"pin {name}<{since}")
    quoted = " ".join(f'"{requirement}"' for requirement in requirements.values())
    yield Finding(
        Cause.LIBRARY_MISSING,
        Severity.NOTE,
        "these pins do not bring all the CUDA libraries that they need; the verdict takes them as installed",
        fix=f"unless the system has them, pip install {quoted}, and add the folders "
        "site-packages/nvidia/*/lib to LD_LIBRARY_PATH",
    )


def _chosen_versions(
    judged: Mapping[str, str], resolved: Mapping[str, str], question: Question
) -> Iterator[Finding]:
    chosen = []
    for name, version in judged.items():
        if name in resolved and not is_nvidia(name) and not exact_pin(question.pins.get(name, "")):
            chosen.append(f"{name} {version}")
    if chosen:
        message = f"judged {join_with_and(chosen, limit=10)}, as a fresh install would choose"
        yield Finding(Cause.UNKNOWN, Severity.NOTE, message, fix="for another version, pin it with ==")


def _recommend(question: Question, catalog: Releases, table: Table | None) -> list[Answer]:
    targets = (question.target, *question.other_targets)
    newest = newest_stack(question, catalog, table)
    if newest is None:
        gpus = join_with_and(target.gpu for target in targets)
        message = f"no torch that gpumatrix knows of runs on {gpus} under {question.target.platform}"
        return [Answer(Status.UNKNOWN, (Finding(Cause.UNKNOWN, Severity.WARNING, message),), None, ())] * len(
            targets
        )
    versions, suggestion = newest
    answers = []
    for target in targets:
        found = assess(versions, structs.replace(question, target=target), catalog)
        evaluation = found.evaluation
        answers.append(
            Answer(evaluation.status, evaluation.findings, suggestion, (), found.judged, evaluation.drivers)
        )
    return answers
