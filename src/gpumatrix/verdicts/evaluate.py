"""`evaluate`: the one function that gives a stack its status on a target.

The table, `plan`, `check`, `doctor` and `verify` all call it, and `pull` and the site read the table.
It is pure. docs/results.md gives its rules in words.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from gpumatrix.model.facts import StackFacts
from gpumatrix.model.families import family_of
from gpumatrix.model.records import LAUNCHERS, Build, Evidence, Runtime, StageFailure
from gpumatrix.model.stack import CPU, ProbeSet, ProbeSpec
from gpumatrix.model.table import ProbeResult, Tested
from gpumatrix.model.target import Target
from gpumatrix.model.verdict import (
    ANY_DRIVER,
    Cause,
    DriverRange,
    Finding,
    Severity,
    Status,
    Verdict,
    by_severity,
    is_same_driver,
    worst,
)
from gpumatrix.probes import registry
from gpumatrix.probes.limited_pass import limit_of_pass
from gpumatrix.verdicts import family_probes
from gpumatrix.verdicts.components import (
    ProbeScope,
    declares_needs,
    families_needed_by,
    family_in,
    is_loading,
    is_optional_feature,
    is_untried_feature,
    outlasts_a_pass,
    scope_of,
)
from gpumatrix.verdicts.default_probes import DEFAULT_SPECS
from gpumatrix.verdicts.drivers import refusal_by_base
from gpumatrix.verdicts.judge import Prediction, blocked_by, judge
from gpumatrix.verdicts.revisions import counts_for
from gpumatrix.verdicts.runs import AggregatedRuns, Run, aggregate_runs, blessed_build, latest

DEFAULT_PROBES = ProbeSet(DEFAULT_SPECS, is_default=True)

_ARCH_CAUSES = (Cause.ARCH_TOO_OLD, Cause.ARCH_NOT_BUILT)
# The runtimes are listed from the strongest evidence to the weakest.
_RUNTIMES = {"docker": "in the image", "venv": "in a venv", "environment": "in an existing environment"}


@dataclass(frozen=True)
class CellEvidence:
    """What has happened to one stack on one gpu, with its present recipe."""

    runs: Sequence[Run] = ()
    stage_failures: Sequence[StageFailure] = ()
    builds: Sequence[Build] = ()  # oldest first
    # What is wrong with the machine at hand. An error among these means that no run there can be trusted.
    machine: Sequence[Finding] = ()


NO_EVIDENCE = CellEvidence()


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


@dataclass(frozen=True)
class _ProbeOutcome:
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


def evaluate(
    facts: StackFacts, target: Target, probes: ProbeSet = DEFAULT_PROBES, evidence: CellEvidence = NO_EVIDENCE
) -> Evaluation:
    specs = _listed_probes(probes, facts)
    exclusions = {}
    for spec in specs:
        if spec.run is None and (reason := family_probes.exclusion(spec.name, facts.packages, target.gpu)):
            exclusions[spec.name] = reason
    applying = {spec.name for spec in specs if spec.name not in exclusions}
    built_in = applying.difference(spec.name for spec in specs if spec.run)
    scope = scope_of(built_in, facts.named & facts.packages.keys() if probes.is_default else ())
    prediction = _with_failed_stages(judge(facts, target, scope), evidence.stage_failures)

    outcomes = []
    for spec in specs:
        if spec.name in exclusions:
            outcomes.append(_not_run(spec.name, spec.required, Status.EXCLUDED, exclusions[spec.name]))
            continue
        predicted = _predicted_status(spec, prediction) if facts.is_known else Status.UNKNOWN
        outcome = _probe_outcome(spec, predicted, prediction, target, evidence)
        if probes.is_default:
            outcome = _excuse_if_incidental(outcome, facts, prediction)
            if predicted is Status.INCOMPATIBLE and _lacks_its_feature(spec.name, prediction):
                outcome = dataclasses.replace(outcome, result=replace(outcome.result, required=False))
        outcomes.append(outcome)
    prediction = _with_refusals_by_base(prediction, target, evidence)
    beyond_probes = _beyond_probes(facts, prediction, applying, scope, probes.is_default)
    evaluation = _conclude(outcomes, prediction, beyond_probes, target.gpu, evidence)

    remarks = list(_untried_features(prediction, scope))
    if evaluation.status is Status.PASS:
        remarks += _left_out_probes(facts, target, specs)
    if remarks:
        return dataclasses.replace(evaluation, findings=by_severity((*evaluation.findings, *remarks)))
    return evaluation


def _listed_probes(probes: ProbeSet, facts: StackFacts) -> list[ProbeSpec]:
    specs = family_probes.with_family_probes(probes.specs, facts.named) if probes.is_default else probes.specs
    return [spec for spec in specs if family_probes.is_listed(spec, facts.packages)]


def _untried_features(prediction: Prediction, scope: ProbeScope) -> Iterator[Finding]:
    """No probe tries a triton without torch, but whoever names it should hear of a feature that it lacks."""
    if not scope.unprobed:
        return
    for finding, components in prediction.components.items():
        if components and all(is_untried_feature(component, scope) for component in components):
            yield replace(_as_warning(finding), probes=())


def _left_out_probes(facts: StackFacts, target: Target, specs: Sequence[ProbeSpec]) -> Iterator[Finding]:
    """A matrix that lists its probes has said what counts. Once they pass, a note says what they left out."""
    for name in family_probes.called_for(facts.named):
        is_left_out = all(spec.name != name for spec in specs)
        if is_left_out and not family_probes.exclusion(name, facts.packages, target.gpu):
            message = (
                f"no kernel of {registry.PROBES[name].family} ran, as the matrix's probes leave out {name}"
            )
            yield Finding(Cause.UNKNOWN, Severity.NOTE, message, fix=f'add {name} to "probes"')


def verdict_on(facts: StackFacts, target: Target) -> Verdict:
    """The prediction for the default probes, whether or not they apply to the stack."""
    specs = _listed_probes(DEFAULT_PROBES, facts)
    prediction = judge(facts, target, scope_of([spec.name for spec in specs]))
    statuses = {spec.name: _predicted_status(spec, prediction) for spec in specs}
    return Verdict(statuses, prediction.findings, dict(prediction.drivers))


def _with_failed_stages(prediction: Prediction, stage_failures: Sequence[StageFailure]) -> Prediction:
    """A stack that was shown not to resolve or compile cannot exist, whatever was predicted of it."""
    proofs = []
    for failure in stage_failures:
        if failure.status is Status.INCOMPATIBLE:
            proofs.append(failure.finding)
    if not proofs:
        return prediction
    # A finding that predicted the failure comes first: it is plainer than the resolver's, and has a fix.
    foreseen = []
    for finding in prediction.findings:
        if finding.cause is proofs[0].cause and finding.severity is Severity.ERROR and not finding.probes:
            foreseen.append(finding)
    return blocked_by((*foreseen, *proofs))


def _with_refusals_by_base(prediction: Prediction, target: Target, evidence: CellEvidence) -> Prediction:
    """Which of the fleet's drivers a base refuses is known once the image has been built."""
    if not (target.fleet_drivers and evidence.builds):
        return prediction
    accepted = evidence.builds[-1].drivers
    refusals = []
    for driver in _unfit_drivers(target, accepted, evidence.runs):
        refusals.append(refusal_by_base(accepted, driver))
    if not refusals:
        return prediction
    findings = by_severity((*prediction.findings, *refusals))
    components = {**prediction.components, **dict.fromkeys(refusals, ())}
    return dataclasses.replace(prediction, findings=findings, components=components)


def _unfit_drivers(target: Target, accepted: DriverRange, runs: Sequence[Run]) -> list[str]:
    """The fleet's drivers that are out of range. A run outranks a prediction, but only for its own driver."""
    unfit = []
    for driver in target.fleet_drivers:
        if not accepted.accepts(driver) and not any(_passed_with(driver, run.record) for run in runs):
            unfit.append(driver)
    return unfit


def _passed_with(driver: str, record: Evidence) -> bool:
    own = record.machine.driver
    return record.status is Status.PASS and own is not None and is_same_driver(driver, own)


def _status_from(findings: Iterable[Finding]) -> Status:
    status = Status.EXPECTED
    for finding in findings:
        if finding.severity is Severity.ERROR:
            return Status.INCOMPATIBLE
        if finding.is_open_question:
            status = Status.UNKNOWN
    return status


def _predicted_status(spec: ProbeSpec, prediction: Prediction) -> Status:
    relevant = []
    for finding in prediction.findings:
        if not finding.probes or spec.name in finding.probes:
            relevant.append(finding)
    status = _status_from(relevant)
    # Nothing is known of what the user's own command needs, except that the stack must exist.
    if status is Status.EXPECTED and (spec.run is not None or not declares_needs(spec.name)):
        return Status.UNKNOWN
    return status


@lru_cache(maxsize=1024)
def _not_run(name: str, required: bool, status: Status, reason: str = "") -> _ProbeOutcome:
    """The result is cached because a large table repeats the same few outcomes."""
    return _ProbeOutcome(name, ProbeResult(status, required, reason))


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


def _launchers(results: Iterable[ProbeResult]) -> tuple[str, ...]:
    return tuple(sorted({result.launcher for result in results if result.launcher and result.required}))


def _probe_outcome(
    spec: ProbeSpec, predicted: Status, prediction: Prediction, target: Target, evidence: CellEvidence
) -> _ProbeOutcome:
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
    if runs and (runs.deciding.record.status is Status.FAIL or not _unfit_drivers(target, accepted, ran)):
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
        return _not_run(spec.name, spec.required, status)
    return _ProbeOutcome(spec.name, _result_of(spec, shown, status), shown.record.findings)


def _outcome_of_runs(spec: ProbeSpec, runs: AggregatedRuns, predicted: Status) -> _ProbeOutcome:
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
    return _ProbeOutcome(spec.name, result, tuple(findings), runs)


def _excuse_if_incidental(outcome: _ProbeOutcome, facts: StackFacts, prediction: Prediction) -> _ProbeOutcome:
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
    return _ProbeOutcome(outcome.name, result, outcome.findings, outcome.runs, is_incidental=True)


def _lacks_its_feature(probe: str, prediction: Prediction) -> bool:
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


def _beyond_probes(
    facts: StackFacts, prediction: Prediction, applying: set[str], scope: ProbeScope, is_default: bool
) -> list[Finding]:
    """The findings that no run settles, because no probe tries what they are about."""
    beyond = []
    for finding, components in prediction.components.items():
        if finding.probes and applying.isdisjoint(finding.probes):
            continue
        # A package can import and still not work. Whoever chose the probes has said what counts, though.
        only_imported = is_default and any(outlasts_a_pass(component, scope) for component in components)
        is_about_no_probe = only_imported or not components
        if finding in facts.findings or (is_about_no_probe and finding.severity is Severity.ERROR):
            beyond.append(finding)
    return beyond


def _conclude(
    outcomes: Sequence[_ProbeOutcome],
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
    if (cap := _status_from(beyond_probes)) is not Status.EXPECTED:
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


def _as_warning(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.WARNING) if finding.severity is Severity.ERROR else finding


def _findings(
    outcomes: Sequence[_ProbeOutcome],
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
            from_runs += map(_as_warning, outcome.findings)

    predicted, overruled = [], []
    for finding in prediction.findings:
        bears_on = applying.intersection(finding.probes) if finding.probes else applying
        if finding.probes and not bears_on:
            continue
        if finding in beyond_probes or not unsettled.isdisjoint(bears_on):
            predicted.append(finding)
            continue
        predicted.append(_as_warning(finding))
        tried = bears_on - left_aside
        if tried and tried <= passed and _status_from([finding]) is not Status.EXPECTED:
            overruled.append(predicted[-1])
    stage_failures = []
    if unsettled:
        stage_failures = [stage_failure.finding for stage_failure in evidence.stage_failures]
    # The first finding gives the reason, so whichever kind decided the status leads.
    rest = predicted + stage_failures if status is Status.INCOMPATIBLE else stage_failures + predicted
    return by_severity(from_runs + rest), tuple(overruled)


def _name_of_passed(outcome: _ProbeOutcome) -> str:
    return f"{outcome.name} ({outcome.result.reason})" if outcome.result.reason else outcome.name


def _reason(
    status: Status,
    counted: Sequence[_ProbeOutcome],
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
