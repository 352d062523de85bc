"""Orders the signatures that matched, so that the root cause comes first."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from msgspec.structs import replace

from gpumatrix.advice.explain.alternatives import with_other_steps
from gpumatrix.advice.explain.fixes import advise
from gpumatrix.advice.explain.scan import SignatureMatch
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.advice.explain.signatures import Breadth
from gpumatrix.model.verdict import Cause, Finding, Severity

_MAX_FINDINGS = 8
_LINES_OF_A_MESSAGE = 30
_BLAME_NOTHING = (Cause.NOT_COMPATIBILITY, Cause.UNKNOWN)
_ABOUT_THE_GPU = re.compile(r"cuda|gpu|cudnn|cublas|nccl|nvidia|triton|kernel|tensorrt", re.IGNORECASE)
_ABOUT_A_RELEASE = re.compile(r"([\w-]+) \d")
_NO_ERROR = Finding(
    Cause.UNKNOWN,
    Severity.NOTE,
    "The log holds no error that gpumatrix knows, so it cannot tell whether the GPU stack is at fault.",
    fix="Give the whole output, standard error included (2>&1). `gpumatrix doctor` tests the stack itself.",
)


class _Tier(IntEnum):
    """In the order of the findings, which docs/explain.md gives in words."""

    ERROR = auto()
    SYMPTOM = auto()
    WARNING = auto()
    VERDICT = auto()
    UNRECOGNISED = auto()
    HINT = auto()
    CONSEQUENCE = auto()
    NO_ERROR = auto()
    ASIDE = auto()


# For the tiers that a signature can have.
_SEVERITIES = {
    _Tier.ERROR: Severity.ERROR,
    _Tier.SYMPTOM: Severity.ERROR,
    _Tier.UNRECOGNISED: Severity.ERROR,
    _Tier.WARNING: Severity.WARNING,
    _Tier.HINT: Severity.WARNING,
    _Tier.CONSEQUENCE: Severity.NOTE,
    _Tier.ASIDE: Severity.NOTE,
}


@dataclass
class _Candidate:
    finding: Finding
    tier: _Tier
    position: int = 0  # of its line, in reading order
    length: int = 0  # of the match
    also: tuple[Cause, ...] = ()
    is_generic: bool = False  # only the exception's class matched, so no other finding explains it
    is_specific: bool = True  # it can show which of another finding's causes is the real one
    is_settled: bool = False  # its facts have decided the cause
    fill_in: Callable[[str], str] = str  # completes its fix


def rank(
    matches: Sequence[SignatureMatch], verdict: Sequence[Finding], setup: LoggedEnvironment
) -> tuple[Finding, ...]:
    """At least one finding, the likeliest cause first. `verdict` is what `check` says of the log's setup."""
    candidates = _candidates(matches, setup)
    failures = [each for each in candidates if each.tier <= _Tier.SYMPTOM]
    verdict = [finding for finding in verdict if _agrees_with_log(finding, failures, setup)]
    for finding in verdict:
        if finding.severity is Severity.ERROR:
            candidates.append(_Candidate(finding, _Tier.VERDICT))
    if all(candidate.tier is _Tier.ASIDE for candidate in candidates):
        candidates.append(_Candidate(_NO_ERROR, _Tier.NO_ERROR))
    candidates.sort(key=_order)
    candidates = _without_repeats(candidates)
    candidates = _place_unrecognised(candidates)
    _disambiguate(candidates)
    candidates = _without_rejected_reasons(candidates)
    _demote_symptoms(candidates)
    findings = []
    for candidate in _without_noise(candidates)[:_MAX_FINDINGS]:
        findings.append(replace(candidate.finding, fix=candidate.fill_in(candidate.finding.fix)))
    for finding in verdict:
        # That `check` lacks a fact is no help to somebody who has an error.
        if finding.severity is Severity.WARNING and finding.cause is not Cause.UNKNOWN:
            findings.append(finding)
    if findings[0].cause is Cause.NOT_COMPATIBILITY:
        # The program got as far as its own bug, so nothing else here is what stopped it.
        findings[1:] = [replace(finding, severity=Severity.NOTE, fix="") for finding in findings[1:]]
    elif findings[0].cause is Cause.OUT_OF_MEMORY:
        findings = [finding for finding in findings if finding not in verdict]
    return tuple(findings[:_MAX_FINDINGS])


def _candidates(matches: Sequence[SignatureMatch], setup: LoggedEnvironment) -> list[_Candidate]:
    applicable = [match for match in matches if _applies(match, setup)]
    # A signature for this GPU hides the others on its line. The scanner cannot do that, because the GPU
    # is known only at the end of the log.
    claimed = {match.position for match in applicable if match.rule.signature.depends_on_gpu}
    candidates = []
    for match in applicable:
        if match.rule.signature.depends_on_gpu or match.position not in claimed:
            candidates.append(_candidate(match, setup))
    return candidates


def _order(candidate: _Candidate) -> tuple[_Tier, int, bool, int]:
    """Of two matches on one line, one that its facts have settled comes first, and then the longer."""
    return candidate.tier, candidate.position, not candidate.is_settled, -candidate.length


def _agrees_with_log(finding: Finding, failures: Sequence[_Candidate], setup: LoggedEnvironment) -> bool:
    """check fills in the packages and builds that the log does not give, so what happened outweighs it."""
    causes = {cause for each in failures for cause in (each.finding.cause, *each.also)}
    if not failures or finding.cause in causes:
        return True
    # What has run was installed, so a verdict that no such build exists comes from a misread version.
    if finding.cause is Cause.NO_SUCH_BUILD:
        return False
    about = _ABOUT_A_RELEASE.match(finding.message)
    return about is None or about[1] in setup.packages


def _applies(match: SignatureMatch, setup: LoggedEnvironment) -> bool:
    signature = match.rule.signature
    if signature.role == "harmless":
        return False
    if match.warned and signature.breadth is Breadth.ANY_ERROR:
        return False
    if signature.gpu_unknown:
        return setup.gpu is None
    if not signature.depends_on_gpu:
        return True
    if setup.capability is None:
        return False
    return (signature.gpu_from or 0) <= setup.capability < (signature.gpu_below or math.inf)


def _candidate(match: SignatureMatch, setup: LoggedEnvironment) -> _Candidate:
    signature = match.rule.signature
    advice, also, fill_in = advise(match, setup)
    is_settled = advice.cause is not None and signature.role in ("error", "symptom")
    cause = advice.cause or signature.cause
    tier = _tier(match, is_settled)
    evidence = "\n".join(f"line {number}: {text}" for text, number in match.quotes.items())
    position = match.position
    if tier is _Tier.UNRECOGNISED:
        # Among unrecognised errors, the last one is what ended the program.
        position = match.last_position
    is_own_bug = cause is Cause.NOT_COMPATIBILITY
    names_a_cause = tier is _Tier.ERROR or (tier is _Tier.WARNING and not is_own_bug)
    return _Candidate(
        Finding(cause, _SEVERITIES[tier], advice.message or signature.message, evidence, advice.fix),
        tier,
        position,
        match.length,
        also,
        is_generic=signature.breadth is Breadth.EXCEPTION and is_own_bug,
        is_specific=names_a_cause and (is_settled or not signature.is_vague),
        is_settled=is_settled,
        fill_in=fill_in,
    )


def _tier(match: SignatureMatch, is_settled: bool) -> _Tier:
    signature = match.rule.signature
    if signature.role == "consequence":
        return _Tier.CONSEQUENCE
    if signature.role == "aside":
        return _Tier.ASIDE
    if signature.role == "hint" or (match.warned and signature.breadth is Breadth.EXCEPTION):
        return _Tier.HINT
    if signature.role == "warning" or match.warned:
        return _Tier.WARNING
    if is_settled:
        return _Tier.ERROR
    if signature.breadth is Breadth.ANY_ERROR:
        return _Tier.UNRECOGNISED
    return _Tier.SYMPTOM if signature.is_vague else _Tier.ERROR


def _without_repeats(candidates: list[_Candidate]) -> list[_Candidate]:
    """A signature seen as an error and as a warning is one finding."""
    first: dict[str, _Candidate] = {}
    for candidate in candidates:
        first.setdefault(candidate.finding.message, candidate)
    return list(first.values())


def _without_noise(candidates: list[_Candidate]) -> list[_Candidate]:
    """Once an error is known, drops what healthy programs print too, and other readings of the same lines."""
    first = candidates[0]
    if first.finding.severity is not Severity.ERROR or first.finding.cause is Cause.UNKNOWN:
        return candidates
    kept, quoted = [first], set(first.finding.evidence.splitlines())
    for other in candidates[1:]:
        lines = set(other.finding.evidence.splitlines())
        is_loose_warning = other.tier is _Tier.WARNING and not other.is_specific
        # After a failure, the program's own errors mostly follow from it.
        is_vague = other.is_generic or other.finding.cause in _BLAME_NOTHING or is_loose_warning
        says_it_again = (
            other.tier is _Tier.SYMPTOM and not other.also and other.finding.cause is first.finding.cause
        )
        adds_something = other.tier < _Tier.VERDICT and not (is_vague or says_it_again or lines <= quoted)
        if other.tier is _Tier.VERDICT or adds_something:
            kept.append(other)
            quoted |= lines
    return kept


def _place_unrecognised(candidates: list[_Candidate]) -> list[_Candidate]:
    """Drops unrecognised errors if a known one matched, and otherwise decides whether they come first."""
    known = [candidate for candidate in candidates if candidate.tier is not _Tier.UNRECOGNISED]
    unknown = [candidate for candidate in candidates if candidate.tier is _Tier.UNRECOGNISED]
    if not unknown or candidates[0].tier <= _Tier.SYMPTOM:
        return known
    # An earlier warning may explain an unrecognised error about the GPU, but not any other error.
    error = unknown[0]
    is_earlier = (error.position, -error.length) < (candidates[0].position, -candidates[0].length)
    if is_earlier or _ABOUT_THE_GPU.search(error.finding.evidence):
        return candidates
    return unknown + known


def _disambiguate(candidates: list[_Candidate]) -> None:
    """If the first finding has several possible causes, moves a finding that shows which to the front."""
    first = candidates[0]
    if not first.also:
        return
    causes = (first.finding.cause, *first.also)
    specific = [other for other in candidates[1:] if other.is_specific and other.finding.cause in causes]
    if first.is_generic or not specific:
        others = ", ".join(first.also)
        message = f"{first.finding.message} The log does not settle the cause; it can also be: {others}."
        first.finding = replace(first.finding, message=message)
        if first.finding.cause not in _BLAME_NOTHING:
            first.finding = replace(first.finding, fix=with_other_steps(first.finding.fix, first.also))
        return
    best = specific[0]
    if best.finding.cause is first.finding.cause and first.tier is _Tier.ERROR:
        return
    first.is_specific = False
    candidates.remove(best)
    candidates.insert(0, best)
    quotes = dict.fromkeys([*best.finding.evidence.splitlines(), *first.finding.evidence.splitlines()])
    best.finding = replace(best.finding, severity=first.finding.severity, evidence="\n".join(quotes))


def _without_rejected_reasons(candidates: list[_Candidate]) -> list[_Candidate]:
    """An error may list a reason for each thing that it tried. Once one explains it, the rest are noise."""
    first, *others = candidates
    if first.tier is not _Tier.ERROR:
        return candidates
    for symptom in others:
        if symptom.tier is _Tier.SYMPTOM and first.finding.cause in symptom.also:
            start = symptom.position
            listed = range(start, start + _LINES_OF_A_MESSAGE)
            others = [each for each in others if not (each.tier is _Tier.WARNING and each.position in listed)]
    return [first, *others]


def _demote_symptoms(candidates: list[_Candidate]) -> None:
    """Turns the symptoms that the first finding explains into notes, since they are not new problems."""
    cause = candidates[0].finding.cause
    for other in candidates[1:]:
        if other.also and not other.is_specific and cause in (other.finding.cause, *other.also):
            other.finding = replace(other.finding, cause=cause, severity=Severity.NOTE, fix="")
