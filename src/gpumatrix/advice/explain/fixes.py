"""Builds the fix for a match: from the log's facts where they give one, and else the signature's own."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gpumatrix.advice.explain.commands import fit_to_setup
from gpumatrix.advice.explain.contradictions import open_causes, overrule
from gpumatrix.advice.explain.cures import find_cure
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies import (
    builds,
    companions,
    drivers,
    extensions,
    indexes,
    jax,
    kernels,
    libraries,
    memory,
    mismatches,
    names,
    onnxruntime,
    packages,
    projects,
    pythons,
    requirements,
    slips,
    stacks,
    tensorflow,
    toolchain,
    triton,
)
from gpumatrix.advice.explain.scan import SignatureMatch
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.advice.explain.statements import stated_cause, stated_cure
from gpumatrix.advice.explain.wording import fit_wording
from gpumatrix.model.families import TORCH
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
        packages.missing_module,
        packages.failed_between_packages,
    ),
    Cause.UNKNOWN: (names.missing_name, packages.failed_between_packages),
    Cause.LIBRARY_MISSING: (
        companions.companion_out_of_step,
        libraries.missing_library,
        tensorflow.libraries_of_release,
        onnxruntime.provider_not_loaded,
        packages.missing_module,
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
# An error that is raised in one of these comes from the package that uses it.
_ONLY_REPORT = ("numpy", "protobuf", "pydantic", "setuptools", "huggingface-hub")
# People paste a name in other quotes, or cut the message before its last one.
_QUOTED_NAME = re.compile(
    r"""(named|attribute|import name|argument|module|from) ['"`\u2018](\w+(?:\.\w+)*)(?:['"`\u2019]|$)"""
)
_PLACEHOLDER = re.compile(
    r"\{(torch|torch_with|torch_for_old_gpu|same_torch|pair|jax|triton|package|framework"
    r"|toolkit|arch|cuda_for_gpu|cuda|python|site|update|go_back|unset_library_path)"
    r"(?::([^}]*))?\}"
)


class Reading(NamedTuple):
    advice: Advice
    also: tuple[Cause, ...]  # the other causes that remain possible
    fill_in: Callable[[str], str]  # completes the fix; that may search the catalog, so it waits


def advise(match: SignatureMatch, setup: LoggedEnvironment) -> Reading:
    signature = match.rule.signature
    line = _QUOTED_NAME.sub(r"\1 '\2'", match.line)
    failure = Failure(signature.cause, line, match.before, match.after, setup)
    advice = stated_cause(signature, failure) or find_cure(match.rule.name, failure)
    for remedy in _REMEDIES.get(signature.cause, ()):
        advice = advice or remedy(failure)
    advice = (
        advice or overrule(signature, failure) or stated_cure(signature, failure) or Advice(signature.fix)
    )
    if signature.cause is Cause.OUT_OF_MEMORY and signature.role == "error":
        advice = memory.with_sizes(advice, signature.message, failure)
    also = () if advice.cause or advice.message else open_causes(signature, failure)
    return Reading(advice, also, lambda fix: fill_in(fix, failure))


def fill_in(template: str, failure: Failure) -> str:
    def value(found: re.Match[str]) -> str:
        words = _value(found[1], found[2] or "", failure)
        torch = failure.setup.packages.get(TORCH)
        if found[1] == "torch" and f" torch=={torch} " in words and "uninstall" not in template.lower():
            return f"{words} (the log shows this torch already)"
        return words

    fix = _PLACEHOLDER.sub(value, template)
    if "SITE_PACKAGES" in fix:
        fix += " `python -m site` shows the folder that SITE_PACKAGES stands for."
    return fit_to_setup(fit_wording(fix, failure), failure.setup)


def _value(name: str, argument: str, failure: Failure) -> str:
    setup = failure.setup
    if name == "torch":
        return stacks.install_torch(failure, argument)
    if name == "torch_for_old_gpu":
        return stacks.for_old_gpu(failure, setup.gpu) or stacks.install_torch(failure)
    if name == "framework":
        return failure.framework or (TORCH if TORCH in failure.surroundings else "the framework")
    if name == "torch_with":
        return stacks.install_beside_torch(failure, argument)
    if name == "same_torch":
        return stacks.reinstall_torch(failure)
    if name == "pair":
        return companions.pair_with_torch(failure, argument)
    if name == "jax":
        return jax.install_jax(failure, argument)
    if name == "triton":
        return triton.install_triton(failure)
    if name == "toolkit":
        return toolchain.install_toolkit(failure)
    if name == "package":
        is_known = failure.culprit not in (None, *_ONLY_REPORT)
        return str(failure.culprit) if is_known else "the package that failed"
    if name == "arch" and failure.capability:
        return "{}.{}".format(*divmod(failure.capability, 10))
    if name == "arch":
        return "the GPU's compute capability"
    if name == "cuda_for_gpu":
        return kernels.cuda_for(setup.gpu)
    if name == "cuda":
        return failure.torch_cuda or "VERSION"
    if name == "update":
        return packages.if_not_your_code(failure)
    if name == "go_back":
        package, limit = argument.split("<")
        return projects.go_back(package, requirements.install(package, f"<{limit}", failure), failure)
    if name == "site":
        return setup.site_packages or "SITE_PACKAGES"
    if name == "python":
        return setup.python or "3"
    if failure.uses_system_cuda:
        path = "PATH" if failure.on_windows else "LD_LIBRARY_PATH"
        return f"put the CUDA and cuDNN that the program was built for, and no others, on {path}"
    if failure.on_windows:
        return "take the CUDA toolkit's and cuDNN's folders off PATH"
    return "run `unset LD_LIBRARY_PATH`, or take the system's CUDA and cuDNN off it"
