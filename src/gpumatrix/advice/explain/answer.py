"""Reads a log, checks the versions that it mentions, and ranks the likely causes."""

from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from gpumatrix.advice.check import Answer, Question, Suggestion, check
from gpumatrix.advice.explain.commands import for_interpreter
from gpumatrix.advice.explain.lines import read_lines
from gpumatrix.advice.explain.rank import rank
from gpumatrix.advice.explain.readings import EnvironmentReader
from gpumatrix.advice.explain.remedies.stacks import TORCH_PIN, labelled, with_cuda_label
from gpumatrix.advice.explain.scan import Scanner
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.model.families import TORCH, family_of
from gpumatrix.model.target import LINUX, WINDOWS, Target
from gpumatrix.model.verdict import Cause, Finding, Severity, Status
from gpumatrix.verdicts.drivers import on_windows
from gpumatrix.verdicts.torch_builds import line_of
from gpumatrix.verdicts.versions import local_label, public

NO_OTHER_STACK_HELPS = (Cause.NOT_COMPATIBILITY, Cause.OUT_OF_MEMORY)


class Explanation(Struct, frozen=True):
    findings: tuple[Finding, ...]  # never empty; the likeliest cause first
    setup: LoggedEnvironment
    check: Status | None  # what `check` says of the setup; None where the log says too little
    suggestion: Suggestion | None


def explain(
    log: BinaryIO,
    *,
    gpu: str | None = None,
    driver: str | None = None,
    environment: LoggedEnvironment | None = None,
) -> Explanation:
    """An `environment` that was read overrides what the log says, and `gpu` and `driver` override both."""
    scanner, reader = Scanner(), EnvironmentReader()
    for lines in read_lines(log):
        scanner.feed(lines)
        reader.feed(lines)
    setup = _overridden(reader.finish(), environment, gpu, driver)
    matches = scanner.finish()
    is_listed = environment is not None or reader.torch_was_listed_by_pip
    answer = _check(setup, plain_is_default=is_listed and not setup.conda)
    if answer is None:
        return Explanation(rank(matches, (), setup), setup, check=None, suggestion=None)
    findings = rank(matches, answer.findings, setup)
    if findings[0].cause in NO_OTHER_STACK_HELPS:
        return Explanation(findings, setup, answer.status, suggestion=None)
    suggestion = _fitted(answer.suggestion, findings[0], setup)
    if suggestion:
        findings = (_with_what_moves_too(findings[0], suggestion, setup), *findings[1:])
    return Explanation(findings, setup, answer.status, suggestion)


def _overridden(
    logged: LoggedEnvironment, environment: LoggedEnvironment | None, gpu: str | None, driver: str | None
) -> LoggedEnvironment:
    setup = logged
    if environment:
        setup = replace(
            environment,
            gpu=environment.gpu or logged.gpu,
            driver=environment.driver or logged.driver,
            # Reading an environment does not look for these three.
            amd=environment.amd or (logged.amd and environment.gpu is None),
            jetson=environment.jetson or logged.jetson,
            system=logged.system,
        )
    return replace(setup, gpu=gpu or setup.gpu, driver=driver or setup.driver)


def _with_what_moves_too(first: Finding, suggestion: Suggestion, setup: LoggedEnvironment) -> Finding:
    """Another torch alone would break the installed packages that are built for this one."""
    moved = []
    for pin in suggestion.pins:
        name, _, version = pin.partition("==")
        is_extension = name != TORCH and family_of(name).brings_torch and name not in first.fix
        if is_extension and name in setup.packages and public(setup.packages[name]) != public(version):
            moved.append(name)
    if not (moved and TORCH_PIN.search(first.fix)):
        return first
    names = " and ".join(moved)
    lead = f"Replace {names} together with torch: `{suggestion.command}`."
    return replace(first, fix=f"{lead} Only if you uninstall {names} instead: {first.fix}")


def _fitted(suggestion: Suggestion | None, first: Finding, setup: LoggedEnvironment) -> Suggestion | None:
    """check's suggestion for this machine, unless it would undo the first fix."""
    if suggestion is None:
        return None
    if setup.may_be_windows:
        suggestion = with_cuda_label(suggestion)
    if setup.platform == WINDOWS and suggestion.drivers.floor:
        drivers = replace(suggestion.drivers, floor=on_windows(suggestion.drivers.floor))
        suggestion = replace(suggestion, drivers=drivers)
    advised = [labelled(torch) for torch in TORCH_PIN.findall(first.fix)]
    suggested = TORCH_PIN.search(suggestion.command)
    if advised and suggested and labelled(suggested[1]) not in advised:
        return None
    return replace(suggestion, command=for_interpreter(suggestion.command, setup))


def _check(setup: LoggedEnvironment, plain_is_default: bool) -> Answer | None:
    """`plain_is_default` says whether a torch without +cuXYZ is known to be PyPI's build."""
    if not (setup.gpu and setup.packages):
        return None
    target = Target(setup.gpu, setup.driver, setup.platform or LINUX)
    torch = setup.packages.get(TORCH)
    if torch is None or local_label(torch) or plain_is_default:
        return check(Question(target, setup.python, setup.packages))
    return _check_every_build(torch, target, setup)


def _check_every_build(torch: str, target: Target, setup: LoggedEnvironment) -> Answer | None:
    """A plain torch may be any build, so only what is wrong with every one of them is known to be wrong."""
    line = line_of(torch)
    if line is None:
        return None
    answers = []
    for build in dict.fromkeys([line.default, *line.builds]):
        answers.append(check(Question(target, setup.python, {**setup.packages, TORCH: f"{torch}+{build}"})))
        shared = set.intersection(*map(_causes_of_errors, answers))
        if not shared:
            return None
    findings = []
    for finding in answers[0].findings:
        if finding.cause in shared:
            message = finding.message.replace(f"{torch}+{line.default}", torch)
            findings.append(replace(finding, message=message))
    return replace(answers[0], findings=tuple(findings))


def _causes_of_errors(answer: Answer) -> set[Cause]:
    return {finding.cause for finding in answer.findings if finding.severity is Severity.ERROR}
