"""Builds the fix for a match: from the log's facts where they give one, and else the signature's own."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gpumatrix.advice.explain.contradictions import open_causes, overrule
from gpumatrix.advice.explain.cures import find_cure
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.placeholders import fill_in
from gpumatrix.advice.explain.remedies.conflicts import (
    companions,
    extensions,
    jax,
    missing_modules,
    names,
    packages,
    requirements,
    slips,
)
from gpumatrix.advice.explain.remedies.gpus import builds, drivers, memory, toolchain
from gpumatrix.advice.explain.remedies.installs import indexes, pythons
from gpumatrix.advice.explain.remedies.libraries import mismatches, missing, onnxruntime, tensorflow
from gpumatrix.advice.explain.scan import SignatureMatch
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.advice.explain.signatures import CompiledSignature
from gpumatrix.advice.explain.statements import stated_cause, stated_cure
from gpumatrix.model.verdict import Cause

Remedy = Callable[[Failure], Advice | None]

# Each looks for its own facts in the message, and gives None if they are not there.
_REMEDIES: dict[Cause, tuple[Remedy, ...]] = {
    Cause.VERSION_CONFLICT: (
        slips.name_clash,
        companions.companion_out_of_step,
        jax.jax_parts_differ,
        names.missing_name,
        slips.wrong_module,
        slips.never_there,
        slips.wrong_thing_passed,
        requirements.demanded_version,
        packages.packages_out_of_step,
    ),
    Cause.NOT_COMPATIBILITY: (
        slips.misspelt_setting,
        names.missing_name,
        slips.never_there,
        missing_modules.missing_module,
        packages.failed_between_packages,
    ),
    Cause.UNKNOWN: (names.missing_name, packages.failed_between_packages),
    Cause.LIBRARY_MISSING: (
        companions.companion_out_of_step,
        missing.missing_library,
        tensorflow.libraries_of_release,
        onnxruntime.provider_not_loaded,
        missing_modules.missing_module,
    ),
    Cause.LIBRARY_MISMATCH: (
        mismatches.old_jit_linker,
        mismatches.other_cudnn,
        mismatches.symbol_not_in_library,
        tensorflow.libraries_of_release,
    ),
    Cause.ABI_MISMATCH: (companions.companion_out_of_step, extensions.built_for_other_torch),
    Cause.ARCH_NOT_BUILT: (builds.no_code_for_gpu, builds.failed_though_covered),
    Cause.DRIVER_TOO_OLD: (
        drivers.image_needs_newer_driver,
        drivers.insufficient_driver,
        drivers.ptx_too_new,
        drivers.torch_needs_newer_driver,
    ),
    Cause.TOOLCHAIN: (toolchain.other_toolkit, toolchain.unknown_arch, toolchain.compiler_too_new),
    Cause.NO_SUCH_BUILD: (
        pythons.python_refused,
        pythons.wheel_for_other_machine,
        pythons.wheels_for_other_machines,
        indexes.no_such_release,
    ),
}
# People paste a name in other quotes, or cut the message before its last one.
_QUOTED_NAME = re.compile(
    r"""(named|attribute|import name|argument|module|from) ['"`\u2018](\w+(?:\.\w+)*)(?:['"`\u2019]|$)"""
)
_BARE_KEYWORD = re.compile(r"(keyword argument) (\w+)$")


class Reading(NamedTuple):
    advice: Advice
    also: tuple[Cause, ...]  # the other causes that remain possible
    fill_in: Callable[[str], str]  # completes the fix; that may search the catalog, so it waits


def advise(match: SignatureMatch, setup: LoggedEnvironment) -> Reading:
    signature = match.rule.signature
    line = _BARE_KEYWORD.sub(r"\1 '\2'", _QUOTED_NAME.sub(r"\1 '\2'", match.line))
    failure = Failure(signature.cause, line, match.before, match.after, setup)
    advice = _first_advice(match.rule, failure)
    if signature.cause is Cause.OUT_OF_MEMORY and signature.role == "error":
        advice = memory.with_sizes(advice, signature.message, failure)
    also = () if advice.cause or advice.message else open_causes(signature, failure)
    return Reading(advice, also, lambda fix: fill_in(fix, failure))


def _first_advice(rule: CompiledSignature, failure: Failure) -> Advice:
    """Tries the sources of a fix from the most exact to the most general."""
    signature = rule.signature
    if advice := stated_cause(signature, failure) or find_cure(rule.name, failure):
        return advice
    for remedy in _REMEDIES.get(signature.cause, ()):
        if advice := remedy(failure):
            return advice
    return overrule(signature, failure) or stated_cure(signature, failure) or Advice(signature.fix)
