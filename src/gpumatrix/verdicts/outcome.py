"""The status of one probe in one cell: from its runs if any count, and otherwise from the prediction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from gpumatrix.model.facts import StackFacts
from gpumatrix.model.families import family_of
from gpumatrix.model.records import Evidence
from gpumatrix.model.stack import ProbeSpec
from gpumatrix.model.table import ProbeResult
from gpumatrix.model.target import Target
from gpumatrix.model.verdict import (
    ANY_DRIVER,
    Cause,
    DriverRange,
    Finding,
    Severity,
    Status,
    is_same_driver,
)
from gpumatrix.probes.limited_pass import limit_of_pass
from gpumatrix.verdicts import family_probes
from gpumatrix.verdicts.components import (
    declares_needs,
    families_needed_by,
    family_in,
    is_loading,
    is_optional_feature,
)
from gpumatrix.verdicts.judge import Prediction
from gpumatrix.verdicts.revisions import counts_for
from gpumatrix.verdicts.runs import AggregatedRuns, CellEvidence, Run, aggregate_runs, latest

_ARCH_CAUSES = (Cause.ARCH_TOO_OLD, Cause.ARCH_NOT_BUILT)


@dataclass(frozen=True)
class ProbeOutcome:
    name: str
    result: ProbeResult
    findings: tuple[Finding, ...] = ()
    runs: AggregatedRuns | None = None
    is_incidental: bool = False  # it tries a package that nobody asked for

    @property
    def applies(self) -> bool:
        return self.result.status is not Status.EXCLUDED

    @property
    def counts(self) -> bool:
        return self.applies and self.result.required


def status_from(findings: Iterable[Finding]) -> Status:
    status = Status.EXPECTED
    for finding in findings:
        if finding.severity is Severity.ERROR:
            return Status.INCOMPATIBLE
        if finding.is_open_question:
            status = Status.UNKNOWN
    return status


def predicted_status(spec: ProbeSpec, prediction: Prediction) -> Status:
    relevant = []
    for finding in prediction.findings:
        if not finding.probes or spec.name in finding.probes:
            relevant.append(finding)
    status = status_from(relevant)
    # Nothing is known of what the user's own command needs, except that the stack must exist.
    if status is Status.EXPECTED and (spec.run is not None or not declares_needs(spec.name)):
        return Status.UNKNOWN
    return status


@lru_cache(maxsize=1024)
def not_run(name: str, required: bool, status: Status, reason: str = "") -> ProbeOutcome:
    """The result is cached because a large table repeats the same few outcomes."""
    return ProbeOutcome(name, ProbeResult(status, required, reason))


def probe_outcome(
    spec: ProbeSpec, predicted: Status, prediction: Prediction, target: Target, evidence: CellEvidence
) -> ProbeOutcome:
    ran, errors, compiles = [], [], []
    for run in evidence.runs:
        record = run.record
        if not counts_for(record, spec):
            continue
        if record.kind == "compile":
            if record.status is not Status.ERROR:
                compiles.append(run)
        elif record.status is Status.ERROR:
            errors.append(run)
        elif record.machine.gpu == target.gpu:  # it ran where its machine says, whatever it is filed under
            ran.append(run)

    accepted = prediction.drivers.get(spec.name, ANY_DRIVER)
    runs = aggregate_runs(ran, accepted, evidence.builds) if ran else None
    if runs and (runs.deciding.record.status is Status.FAIL or not unfit_drivers(target, accepted, ran)):
        return _outcome_of_runs(spec, runs, predicted)

    status = predicted
    a_stage_broke = any(failure.status is Status.ERROR for failure in evidence.stage_failures)
    if (errors or a_stage_broke) and predicted is not Status.INCOMPATIBLE:
        status = Status.ERROR
    # A compile can rule a GPU out. That it succeeds is weak evidence, so the prediction then stands.
    if compiles and latest(compiles).record.status is Status.INCOMPATIBLE:
        shown, status = latest(compiles), Status.INCOMPATIBLE
    elif errors and status is Status.ERROR:
        shown = latest(errors)
    elif compiles:
        shown = latest(compiles)
    else:
        return not_run(spec.name, spec.required, status)
    return ProbeOutcome(spec.name, _result_of(spec, shown, status), shown.record.findings)


def _outcome_of_runs(spec: ProbeSpec, runs: AggregatedRuns, predicted: Status) -> ProbeOutcome:
    record = runs.deciding.record
    result = replace(_result_of(spec, runs.deciding, record.status), flaky=runs.flaky)
    if (predicted, record.status) in ((Status.INCOMPATIBLE, Status.PASS), (Status.EXPECTED, Status.FAIL)):
        result = replace(result, predicted=predicted)
    if record.status is Status.PASS and family_probes.is_family_probe(spec):
        limit = limit_of_pass(record.gpu, record.numbers, record.tolerances, record.on_device)
        result = replace(result, reason=limit.label if limit else "")
    findings = list(record.findings)
    for failure in runs.old_driver_failures:
        message = f"{spec.name} failed with driver {failure.machine.driver} and passed with a newer one"
        findings.append(Finding(Cause.DRIVER_TOO_OLD, Severity.WARNING, message, probes=(spec.name,)))
    return ProbeOutcome(spec.name, result, tuple(findings), runs)


def _result_of(spec: ProbeSpec, run: Run, status: Status) -> ProbeResult:
    record = run.record
    return ProbeResult(
        status,
        spec.required,
        numbers=record.numbers,
        tolerances=record.tolerances,
        evidence=run.path,
        date=record.created,
        launcher=record.launched_by if record.kind == "run" else None,
        emulated=record.machine.emulated,
    )


def unfit_drivers(target: Target, accepted: DriverRange, runs: Sequence[Run]) -> list[str]:
    """The fleet's drivers that are out of range. A run outranks a prediction, but only for its own driver."""
    unfit = []
    for driver in target.fleet_drivers:
        if not accepted.accepts(driver) and not any(_passed_with(driver, run.record) for run in runs):
            unfit.append(driver)
    return unfit


def _passed_with(driver: str, record: Evidence) -> bool:
    own = record.machine.driver
    return record.status is Status.PASS and own is not None and is_same_driver(driver, own)


def excuse_if_incidental(outcome: ProbeOutcome, facts: StackFacts, prediction: Prediction) -> ProbeOutcome:
    """A package that merely comes with another, as triton does with torch, need not support the target.

    Its probe is still shown, and is required wherever the package does support the target.
    """
    named = {family_of(name).name for name in facts.named}
    incidental = set()
    for family in families_needed_by(outcome.name) - named:
        if family_of(family).comes_with:
            incidental.add(family)
    if not incidental:
        return outcome
    did_not_compile = outcome.result.status is Status.INCOMPATIBLE and outcome.result.evidence is not None
    result = outcome.result
    if did_not_compile or _is_unsupported(incidental, prediction):
        result = replace(result, required=False)
    return ProbeOutcome(outcome.name, result, outcome.findings, outcome.runs, is_incidental=True)


def lacks_its_feature(probe: str, prediction: Prediction) -> bool:
    """Most programs work without any one optional feature, so its absence rules out that probe alone.

    That does not excuse a probe which another fault rules out too.
    """
    is_about_features = []
    for finding, components in prediction.components.items():
        if finding.severity is Severity.ERROR and probe in finding.probes:
            is_about_features.append(all(map(is_optional_feature, components)))
    return bool(is_about_features) and all(is_about_features)


def _is_unsupported(families: set[str], prediction: Prediction) -> bool:
    for finding, components in prediction.components.items():
        is_about_them = any(family_in(each) in families and not is_loading(each) for each in components)
        is_warning_of_arch = finding.severity is Severity.WARNING and finding.cause in _ARCH_CAUSES
        if is_about_them and (finding.severity is Severity.ERROR or is_warning_of_arch):
            return True
    return False
