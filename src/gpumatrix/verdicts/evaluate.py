"""`evaluate`: the one function that gives a stack its status on a target.

The table, `plan`, `check`, `doctor` and `verify` all call it, and `pull` and the site read the table.
It is pure. docs/results.md gives its rules in words.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpumatrix.model.facts import StackFacts
from gpumatrix.model.records import StageFailure
from gpumatrix.model.stack import ProbeSet, ProbeSpec
from gpumatrix.model.target import Target
from gpumatrix.model.verdict import (
    Cause,
    Finding,
    Severity,
    Status,
    Verdict,
    by_severity,
)
from gpumatrix.probes import registry
from gpumatrix.verdicts import family_probes
from gpumatrix.verdicts.components import (
    ProbeScope,
    is_untried_feature,
    outlasts_a_pass,
    scope_of,
)
from gpumatrix.verdicts.conclusion import Evaluation, as_warning, conclude
from gpumatrix.verdicts.default_probes import DEFAULT_SPECS
from gpumatrix.verdicts.drivers import refusal_by_base
from gpumatrix.verdicts.judge import Prediction, blocked_by, judge
from gpumatrix.verdicts.outcome import (
    excuse_if_incidental,
    lacks_its_feature,
    not_run,
    predicted_status,
    probe_outcome,
    unfit_drivers,
)
from gpumatrix.verdicts.runs import CellEvidence

__all__ = ["DEFAULT_PROBES", "CellEvidence", "Evaluation", "evaluate", "verdict_on"]

DEFAULT_PROBES = ProbeSet(DEFAULT_SPECS, is_default=True)
NO_EVIDENCE = CellEvidence()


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
            outcomes.append(not_run(spec.name, spec.required, Status.EXCLUDED, exclusions[spec.name]))
            continue
        predicted = predicted_status(spec, prediction) if facts.is_known else Status.UNKNOWN
        outcome = probe_outcome(spec, predicted, prediction, target, evidence)
        if probes.is_default:
            outcome = excuse_if_incidental(outcome, facts, prediction)
            if predicted is Status.INCOMPATIBLE and lacks_its_feature(spec.name, prediction):
                outcome = dataclasses.replace(outcome, result=replace(outcome.result, required=False))
        outcomes.append(outcome)
    prediction = _with_refusals_by_base(prediction, target, evidence)
    beyond_probes = _beyond_probes(facts, prediction, applying, scope, probes.is_default)
    evaluation = conclude(outcomes, prediction, beyond_probes, target.gpu, evidence)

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
            yield replace(as_warning(finding), probes=())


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
    statuses = {spec.name: predicted_status(spec, prediction) for spec in specs}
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
    for driver in unfit_drivers(target, accepted, evidence.runs):
        refusals.append(refusal_by_base(accepted, driver))
    if not refusals:
        return prediction
    findings = by_severity((*prediction.findings, *refusals))
    components = {**prediction.components, **dict.fromkeys(refusals, ())}
    return dataclasses.replace(prediction, findings=findings, components=components)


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
