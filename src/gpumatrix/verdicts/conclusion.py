"""A cell's conclusion from the outcomes of its probes: its status, drivers, blessing, findings and reason."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpumatrix.model.records import LAUNCHERS, Build, Evidence, Runtime
from gpumatrix.model.stack import CPU
from gpumatrix.model.table import ProbeResult, Tested
from gpumatrix.model.verdict import (
    ANY_DRIVER,
    DriverRange,
    Finding,
    Severity,
    Status,
    by_severity,
    worst,
)
from gpumatrix.verdicts.judge import Prediction
from gpumatrix.verdicts.outcome import ProbeOutcome, status_from
from gpumatrix.verdicts.runs import CellEvidence, blessed_build

# The runtimes are listed from the strongest evidence to the weakest.
_RUNTIMES = {"docker": "in the image", "venv": "in a venv", "environment": "in an existing environment"}


@dataclass(frozen=True)
class Evaluation:
    status: Status
    reason: str  # one line
    probes: dict[str, ProbeResult]
    findings: tuple[Finding, ...]  # only what decides the status has the rank of an error
    drivers: DriverRange
    image_id: str | None  # the blessed build
    build: Build | None  # the blessed one or, without one, the newest
    tested: tuple[Tested, ...]
    runtime: Runtime | None  # the weakest one that had a say
    prediction: Prediction
    overruled: tuple[Finding, ...]  # those of `findings` that were predicted, and that a pass has settled

    @property
    def launchers(self) -> tuple[str, ...]:
        """What started the runs that decide the status."""
        return _launchers(self.probes.values())


def conclude(
    outcomes: Sequence[ProbeOutcome],
    prediction: Prediction,
    beyond_probes: Sequence[Finding],
    gpu: str,
    evidence: CellEvidence,
) -> Evaluation:
    counted = [outcome for outcome in outcomes if outcome.counts]
    runs_by_probe = [outcome.runs for outcome in counted if outcome.runs]
    deciding = [runs.deciding.record for runs in runs_by_probe]
    status = worst(outcome.result.status for outcome in counted)
    gpu_went_unused = status is Status.PASS and gpu != CPU and not any(run.on_device for run in deciding)
    if gpu_went_unused:
        status = Status.UNKNOWN
    if (cap := status_from(beyond_probes)) is not Status.EXPECTED:
        status = worst((status, cap))
    if any(finding.severity is Severity.ERROR for finding in evidence.machine):
        status = worst((status, Status.ERROR))

    image_id = None
    tested: tuple[Tested, ...] = ()
    if status is Status.PASS:
        image_id, tested = blessed_build(runs_by_probe, gpu)
    builds = [build for build in evidence.builds if build.image_id == image_id] or evidence.builds
    build = builds[-1] if builds else None

    # An image's base can refuse drivers too.
    drivers = build.drivers if build and gpu != CPU else ANY_DRIVER
    for outcome in counted:
        if not outcome.is_incidental and outcome.name in prediction.drivers:
            drivers &= prediction.drivers[outcome.name]
    results = {}
    for outcome in outcomes:
        results[outcome.name] = outcome.result
        own_drivers = drivers & prediction.drivers.get(outcome.name, ANY_DRIVER)
        if outcome.applies and own_drivers != drivers:
            results[outcome.name] = replace(outcome.result, drivers=own_drivers)

    findings, overruled = _findings(outcomes, prediction, beyond_probes, evidence, status)
    runtime = max((record.runtime for record in deciding), key=list(_RUNTIMES).index, default=None)
    if gpu_went_unused and status is Status.UNKNOWN:
        reason = "its probes passed, but none of them computes on the GPU"
    else:
        reason = _reason(status, counted, findings, deciding, runtime)
    return Evaluation(
        status, reason, results, findings, drivers, image_id, build, tested, runtime, prediction, overruled
    )


def _launchers(results: Iterable[ProbeResult]) -> tuple[str, ...]:
    return tuple(sorted({result.launcher for result in results if result.launcher and result.required}))


def as_warning(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.WARNING) if finding.severity is Severity.ERROR else finding


def _findings(
    outcomes: Sequence[ProbeOutcome],
    prediction: Prediction,
    beyond_probes: Sequence[Finding],
    evidence: CellEvidence,
    status: Status,
) -> tuple[tuple[Finding, ...], tuple[Finding, ...]]:
    """Return all findings, with those of runs first, and separately the ones that a pass overruled."""
    applying, passed, unsettled, left_aside = set(), set(), set(), set()
    from_runs = list(evidence.machine)
    for outcome in outcomes:
        if outcome.applies:
            applying.add(outcome.name)
        if outcome.result.status is Status.PASS:
            passed.add(outcome.name)
        if outcome.counts and outcome.runs is None:
            unsettled.add(outcome.name)
        if not outcome.counts and outcome.runs is None:
            left_aside.add(outcome.name)
        if outcome.counts:
            from_runs += outcome.findings
        else:
            from_runs += map(as_warning, outcome.findings)

    predicted, overruled = [], []
    for finding in prediction.findings:
        bears_on = applying.intersection(finding.probes) if finding.probes else applying
        if finding.probes and not bears_on:
            continue
        if finding in beyond_probes or not unsettled.isdisjoint(bears_on):
            predicted.append(finding)
            continue
        predicted.append(as_warning(finding))
        tried = bears_on - left_aside
        if tried and tried <= passed and status_from([finding]) is not Status.EXPECTED:
            overruled.append(predicted[-1])
    stage_failures = []
    if unsettled:
        stage_failures = [stage_failure.finding for stage_failure in evidence.stage_failures]
    # The first finding gives the reason, so whichever kind decided the status leads.
    rest = predicted + stage_failures if status is Status.INCOMPATIBLE else stage_failures + predicted
    return by_severity(from_runs + rest), tuple(overruled)


def _name_of_passed(outcome: ProbeOutcome) -> str:
    return f"{outcome.name} ({outcome.result.reason})" if outcome.result.reason else outcome.name


def _reason(
    status: Status,
    counted: Sequence[ProbeOutcome],
    findings: Sequence[Finding],
    deciding: Sequence[Evidence],
    runtime: Runtime | None,
) -> str:
    if not counted:
        return "no required probe applies"
    if status is Status.EXPECTED and deciding:
        waiting = [outcome.name for outcome in counted if outcome.result.status is status]
        if waiting:
            return f"its other probes passed; {', '.join(waiting)} did not run there"
    if status is Status.EXPECTED:
        return "its device code, links and rules hold; it has not run there"
    if status is Status.PASS:
        machine = deciding[0].machine
        where = f"{machine.gpu_name}, driver {machine.driver}" if machine.gpu_name else "the CPU"
        names = ", ".join(map(_name_of_passed, counted))
        reason = f"{names} passed on {where}, {_RUNTIMES[runtime or 'docker']}"
        if runtime == "docker":
            launchers = _launchers(outcome.result for outcome in counted)
            reason += f", {' and '.join(LAUNCHERS.get(name, name) for name in launchers)}"
        is_emulated = any(outcome.result.emulated for outcome in counted)
        return f"{reason}, emulated" if is_emulated else reason
    flaky = "flaky: " if any(outcome.result.flaky for outcome in counted) else ""
    for finding in findings:
        if finding.severity is Severity.ERROR or finding.is_open_question:
            return flaky + " ".join(finding.message.split())
    names = ", ".join(outcome.name for outcome in counted if outcome.result.status is status)
    return f"{flaky}{names} failed" if status is Status.FAIL else f"{names} did not run there"
