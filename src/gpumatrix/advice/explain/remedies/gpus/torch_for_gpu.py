"""Whether the log's torch has code for a GPU, and the nearest build of torch that has."""

import re

from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.remedies.stacks import (
    command_for,
    command_for_build,
    for_old_gpu,
    has_code,
    likely_release,
)
from gpumatrix.advice.explain.setup import BLACKWELL, HOPPER, TURING
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.families import TORCH
from gpumatrix.model.stack import gpu_order
from gpumatrix.model.target import LINUX, Target
from gpumatrix.verdicts.drivers import first_toolkit, toolkit_dropped, toolkit_knows
from gpumatrix.verdicts.torch_builds import cuda_of, line_of
from gpumatrix.verdicts.versions import by_distance, installable, local_label, numbers, public, within

_BEFORE_KEPLER_2 = re.compile(r"is of cuda capability (?:2\.\d|3\.0)|minimum cuda capability .{0,40} is 3\.")
_LISTS_BLACKWELL = re.compile(r"supports CUDA capabilities .{0,100}sm_120")
_DROPS_OLD_GPUS = (12, 8)
# A torch that lacks a GPU before Blackwell is most often no later than this one.
_LAST_FOR_CUDA_10 = "1.12.1"
_OLDEST_IN_WHEELS = 37  # the K80


def torch_covers(gpu: str, failure: Failure) -> bool | None:
    """None unless every build that the log's torch may be gives the same answer."""
    torch = failure.setup.packages.get(TORCH)
    if torch is None:
        # Every build runs on Turing. Only those for CUDA 10 lack Ampere, and no Python after 3.10 has one.
        is_late = within(failure.setup.python or "", ">=3.11") or "TORCH_USE_CUDA_DSA" in failure.surroundings
        if is_late and not failure.on_jetson and TURING <= gpu_order(gpu) < HOPPER:
            return True
        return True if gpu_order(gpu) == TURING else None
    if within(torch, "<1.7") and gpu_order(gpu) > TURING and not failure.torch_is_unreleased:
        return False
    line = line_of(torch)
    if failure.on_jetson:
        return None
    if within(torch, ">=1.3,<1.7") and gpu_order(gpu) == TURING and not local_label(torch):
        return True  # PyPI's builds of these are for CUDA 10.
    if line is None or failure.torch_is_unreleased:
        return (gpu_order(gpu) >= TURING and torchs_cuda_knows(gpu, failure)) or None
    builds = [local_label(torch)] if local_label(torch) else line.builds
    answers = {has_code(public(torch), build, _target(gpu, failure)) for build in builds}
    return answers.pop() if len(answers) == 1 else None


def torchs_cuda_knows(gpu: str, failure: Failure) -> bool:
    """False also where the log does not give torch's CUDA."""
    return bool(toolkit_knows(failure.torch_cuda or "0", gpu))


def is_dropping(gpu: str | None, failure: Failure) -> bool:
    """Some of these builds still list an old GPU, although their libraries have begun to leave it out."""
    return toolkit_dropped("13.0", gpu or "") and numbers(failure.torch_cuda or "") >= _DROPS_OLD_GPUS


def other_torch(gpu: str | None, failure: Failure) -> str:
    """Another build of the installed release breaks less than another release does."""
    if failure.on_jetson:
        return "Install the torch that NVIDIA builds for your JetPack (`cat /etc/nv_tegra_release`)."
    if _BEFORE_KEPLER_2.search(failure.surroundings) or (gpu and gpu_order(gpu) < _OLDEST_IN_WHEELS):
        return (
            f"No current wheel of torch covers {gpu or 'a GPU this old'}. Use a newer GPU or the CPU, or "
            "compile torch with TORCH_CUDA_ARCH_LIST set to {arch}: 3.5 needs CUDA 11 or older, and 3.0 "
            "CUDA 10."
        )
    if gpu is None:
        return _for_unknown_gpu(failure)
    is_known = TORCH in failure.setup.packages
    if toolkit_dropped("13.0", gpu) and not toolkit_dropped("12.0", gpu):
        release = likely_release(failure)
        if within(release, ">=2.7") and (command := for_old_gpu(failure, gpu)):
            lead = (
                f"Builds for CUDA 12.8 and later are dropping {gpu}, so keep your release of torch and take"
            )
            if is_known:
                return f"{lead} its build for 12.6: {command}."
            return f"{lead} its build for 12.6. If `pip show torch` gives {release}, that is {command}."
    command = first_build(gpu, failure) if first_toolkit(gpu) and not is_known else command_for(failure)
    if command is None:
        return "Install a torch that covers the GPU: {torch}."
    fix = f"Install a torch that covers the GPU: {command}."
    if toolkit := first_toolkit(gpu):
        needed = "11" if gpu.startswith("sm_8") else toolkit  # They all run the code for an A100.
        if not is_known:
            other = "another release from 1.7 on" if needed == "11" else "a later release"
            return f"{fix} If `pip show torch` gives {other}, take its build for CUDA {needed} or later."
        fix += f" {gpu} needs a build for CUDA {needed} or later."
    return fix


def _for_unknown_gpu(failure: Failure) -> str:
    is_early = within(likely_release(failure), "<2") and not torch_covers("sm_86", failure)
    if is_early and (command := first_build("sm_86", failure)):
        return (
            f"An RTX 30, RTX 40 or A100 needs a torch for CUDA 11, such as {command}. On a GPU as old as a "
            "K40 or GT 730, use the CPU, or compile torch for it."
        )
    old = None if torch_covers("sm_60", failure) else for_old_gpu(failure, None)
    is_old = "no longer" in failure.line or _LISTS_BLACKWELL.search(failure.surroundings)
    new = None if is_old or torch_covers("sm_120", failure) else command_for(failure, gpu="sm_120")
    steps = [f"For an RTX 50, run {new}."] if new else []
    if torch_covers("sm_90", failure) is False and (hopper := first_build("sm_90", failure)):
        steps.append(f"For an H100, run {hopper}.")
    if old:
        steps.append(f"For a GPU from the GTX 900, P100 and V100 to the RTX 40 and H100, run {old}.")
    if not steps:
        return "Install a torch that covers the GPU; `gpumatrix check --gpu GPU` names one."
    if TORCH not in failure.setup.packages:
        steps.append("If `pip show torch` gives a later release, keep that and change only its CUDA.")
    return " ".join(steps)


def first_build(gpu: str, failure: Failure, compiles: bool = False) -> str | None:
    """A torch that fails on a recent GPU is older than it, so the first build to cover it is nearest."""
    near = likely_release(failure)
    if TORCH not in failure.setup.packages and gpu_order(gpu) < BLACKWELL:
        near = min(near, _LAST_FOR_CUDA_10, key=numbers)
    catalog = load_catalog()
    for python in (failure.setup.python, None):
        for version in by_distance([each.version for each in installable(catalog, TORCH, python)], near):
            line = line_of(version)
            for backend in line.builds if line else ():
                # Code for an earlier GPU of the same major runs, but a compiler has to know the GPU itself.
                suits = not compiles or toolkit_knows(cuda_of(backend) or "", gpu)
                if not (suits and has_code(version, backend, _target(gpu, failure))):
                    continue
                if command := command_for_build(failure, f"{version}+{backend}", gpu):
                    return command
    return None


def _target(gpu: str, failure: Failure) -> Target:
    return Target(gpu, None, failure.setup.platform or LINUX)
