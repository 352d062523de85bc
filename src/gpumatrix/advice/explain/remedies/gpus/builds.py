"""A build that has no code for the GPU, and the one that has."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.gpus.kernels import (
    REBUILD,
    TRY_TORCH,
    cuda_for,
    extension_that_failed,
    for_extension,
    for_program,
    uses_torch,
)
from gpumatrix.advice.explain.remedies.gpus.toolchain import arch_before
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
from gpumatrix.model.stack import CPU, gpu_order
from gpumatrix.model.target import LINUX, Target
from gpumatrix.verdicts.drivers import first_toolkit, toolkit_dropped, toolkit_knows
from gpumatrix.verdicts.torch_builds import cuda_of, line_of
from gpumatrix.verdicts.versions import by_distance, installable, local_label, numbers, public, within

_TORCH_COMPLAINS = re.compile(
    r"PyTorch install|version of PyTorch|PyTorch no longer|PyTorch release|compute capability \(CC\)"
    r"|PyTorch with a following|published PyTorch|minimum cuda capability"
)
_NO_CODE = re.compile(
    rf"no kernel image|NoKernelImage|NO_BINARY_FOR_GPU|invalid device function|{_TORCH_COMPLAINS.pattern}"
)
_UNKNOWN_ARCH = re.compile(r"Unknown CUDA arch \((\d\d?)\.(\d)")
_NVRTC_COMPLAINS = "invalid value for --gpu-arch"
_BEFORE_KEPLER_2 = re.compile(r"is of cuda capability (?:2\.\d|3\.0)|minimum cuda capability .{0,40} is 3\.")
_LISTS_BLACKWELL = re.compile(r"supports CUDA capabilities .{0,100}sm_120")
# An extension reports the place in its own source, or names its own function.
_IN_AN_EXTENSION = re.compile(
    r" at (?!\S*(?:aten|THC|ATen|caffe2|c10))\S{1,300}\.cu\b"
    r"|^(?:[Ee]rror in \w+|CUDA kernel failed|cudaCheckError)"
)
_LIBRARY_FAILED = re.compile(r"CU(?:BLAS|DNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)")
_DROPS_OLD_GPUS = (12, 8)
# A torch that lacks a GPU before Blackwell is most often no later than this one.
_LAST_FOR_CUDA_10 = "1.12.1"
_RECENT_GPUS = {"sm_89": "an RTX 30, RTX 40 or H100", "sm_120": "an RTX 50"}
_NEEDS_TORCH = re.compile(r"torch==|Keep torch|[Ii]nstall (?:a )?torch")
_OLDEST_IN_WHEELS = 37  # the K80


def no_code_for_gpu(failure: Failure) -> Advice | None:
    gpu = failure.setup.gpu if failure.setup.gpu != CPU else None
    if (arch := _UNKNOWN_ARCH.search(failure.line)) and first_toolkit(f"sm_{arch[1]}{arch[2]}"):
        return _unknown_to_torch(f"sm_{arch[1]}{arch[2]}", failure)
    with_torch = uses_torch(failure)
    is_of_nvrtc = _NVRTC_COMPLAINS in failure.line
    if is_of_nvrtc and with_torch is False:
        return _unknown_to_other_nvrtc(gpu, failure)
    if "compatible tinycudann" in failure.line:
        return for_extension("tinycudann", gpu, True, failure)
    if not (is_of_nvrtc or _NO_CODE.search(failure.line)):
        return None
    advice = _unknown_to_nvrtc(gpu, failure) if is_of_nvrtc else _no_code(gpu, failure)
    if advice and with_torch is None and _NEEDS_TORCH.search(advice.fix):
        return Advice(
            f"The log does not show torch, but this most often comes from it. {advice.fix} If the program "
            f"does not use torch, take a release of it that is built with {cuda_for(gpu)}."
        )
    return advice


def _no_code(gpu: str | None, failure: Failure) -> Advice:
    covered = _torch_covers(gpu, failure) if gpu else None
    torch = failure.setup.packages.get(TORCH)
    in_image = " In a container, take or build an image with that torch." if failure.setup.container else ""
    if _TORCH_COMPLAINS.search(failure.surroundings):
        if covered and cuda_of(local_label(str(torch))) and not _is_dropping(gpu, failure):
            return Advice(
                'Run `python -c "import torch; print(torch.__file__, torch.cuda.get_arch_list())"` with the '
                "program's own Python, and install that build there. A launcher may reinstall its own torch.",
                f"torch {torch} covers {gpu}, so the program probably ran with another torch.",
            )
        fix = _other_torch(gpu, failure)
        if gpu == "sm_50" and "no longer" in failure.line and "minimum" not in failure.surroundings:
            fix += " If it is torch 0.3, which left this GPU out too, take 0.4.1."
        return Advice(fix + in_image)
    if covered is False and not failure.framework:
        return Advice(f"{_other_torch(gpu, failure)} Then rebuild any extension that you compiled.{in_image}")
    extension, with_torch = extension_that_failed(failure), uses_torch(failure)
    if (
        "invalid device function" in failure.line
        and (extension or with_torch)
        and "/THC/" not in failure.line
    ):
        return Advice(
            f"Most often {extension or 'an extension'} was compiled with another CUDA than torch's, or for "
            f"another GPU. Make `nvcc --version` match torch.version.cuda, {REBUILD}. If {TRY_TORCH} fails "
            "too, torch itself needs a build for the GPU."
        )
    if extension:
        return for_extension(extension, gpu, covered, failure)
    if with_torch is False or (with_torch is None and "invalid device function" in failure.line):
        return Advice(for_program(gpu, failure))
    if _is_dropping(gpu, failure):
        return Advice(f"{_other_torch(gpu, failure)} If an extension failed and not torch, {REBUILD}.")
    if _IN_AN_EXTENSION.search(failure.line):
        return Advice(f"The kernel is an extension's: {REBUILD}.")
    if covered:
        return Advice(
            "Keep torch. Upgrade or turn off the extension that failed, such as xformers or flash-attn. If "
            f"you compiled it, {REBUILD}. "
            "`gpumatrix doctor` shows which file lacks the code, and whether this torch is the one in use.",
            f"{f'torch {torch}' if torch else 'Any torch of that time'} covers {gpu}, so the kernel that "
            "lacks code for it is probably an extension's.",
        )
    is_newest = gpu and not torch and gpu_order(gpu) >= BLACKWELL
    if is_newest or failure.on_jetson or toolkit_dropped("12.0", gpu or ""):
        return Advice(f"{_other_torch(gpu, failure)} If {TRY_TORCH} works, it is an extension's: {REBUILD}.")
    return Advice(
        f"The log does not say whose kernel it is. If {TRY_TORCH} works, it is an extension's: {REBUILD}. "
        f"If it fails, it is torch's. {_other_torch(gpu, failure)}"
    )


def failed_though_covered(failure: Failure) -> Advice | None:
    """Another torch is no cure for cuBLAS or cuDNN where the installed one is made for the GPU."""
    gpu = failure.setup.gpu or ""
    if not (_LIBRARY_FAILED.search(failure.line) and first_toolkit(gpu) and _torch_covers(gpu, failure)):
        return None
    if TORCH not in failure.setup.packages or not torchs_cuda_knows(gpu, failure):
        return None
    return Advice(
        f"torch {failure.setup.packages[TORCH]} covers {gpu}, so keep it. Lower the batch size, and run once "
        "on the CPU or with CUDA_LAUNCH_BLOCKING=1 to find a label or token id out of range. If it stays, "
        "{unset_library_path}; `gpumatrix doctor` shows mixed libraries."
    )


def _other_torch(gpu: str | None, failure: Failure) -> str:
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
    command = _first_build(gpu, failure) if first_toolkit(gpu) and not is_known else command_for(failure)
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
    is_early = within(likely_release(failure), "<2") and not _torch_covers("sm_86", failure)
    if is_early and (command := _first_build("sm_86", failure)):
        return (
            f"An RTX 30, RTX 40 or A100 needs a torch for CUDA 11, such as {command}. On a GPU as old as a "
            "K40 or GT 730, use the CPU, or compile torch for it."
        )
    old = None if _torch_covers("sm_60", failure) else for_old_gpu(failure, None)
    is_old = "no longer" in failure.line or _LISTS_BLACKWELL.search(failure.surroundings)
    new = None if is_old or _torch_covers("sm_120", failure) else command_for(failure, gpu="sm_120")
    steps = [f"For an RTX 50, run {new}."] if new else []
    if _torch_covers("sm_90", failure) is False and (hopper := _first_build("sm_90", failure)):
        steps.append(f"For an H100, run {hopper}.")
    steps += [f"For a GPU from the GTX 900, P100 and V100 to the RTX 40 and H100, run {old}."] if old else []
    if not steps:
        return "Install a torch that covers the GPU; `gpumatrix check --gpu GPU` names one."
    if TORCH not in failure.setup.packages:
        steps.append("If `pip show torch` gives a later release, keep that and change only its CUDA.")
    return " ".join(steps)


def _first_build(gpu: str, failure: Failure, compiles: bool = False) -> str | None:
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


def _unknown_to_nvrtc(gpu: str | None, failure: Failure) -> Advice | None:
    without = "If TorchScript raised it, PYTORCH_JIT=0 does without compiling."
    if gpu is None:
        steps = []
        for example, words in _RECENT_GPUS.items():
            if torchs_cuda_knows(example, failure):
                continue
            # Nobody runs a GPU with a Python for which no torch covers it.
            if (command := _first_build(example, failure, compiles=True)) and "in place of" not in command:
                steps.append(f"For {words}, run {command}.")
        steps = steps or [
            "Install torch's build for a CUDA that knows the GPU, such as 13.0 for a GB10 or B300."
        ]
        return Advice(" ".join([*steps, without]))
    if failure.torch_cuda and toolkit_knows(failure.torch_cuda, gpu):
        return Advice(
            "First {unset_library_path}; `gpumatrix doctor` shows which libnvrtc is loaded. " + without,
            f"torch's CUDA {failure.torch_cuda} knows {gpu}, so another NVRTC was probably loaded.",
        )
    if toolkit_dropped("13.0", gpu):
        return Advice(
            f"{_other_torch(gpu, failure)} {without}",
            f"The NVRTC that was loaded cannot compile for {gpu}, most often because it has dropped it.",
        )
    if command := _first_build(gpu, failure, compiles=True):
        fix = f"Install a torch whose CUDA knows {gpu}: {command}. {without}"
        return Advice(fix, f"The NVRTC that torch loaded cannot compile for {gpu}.")
    return None


def _unknown_to_other_nvrtc(gpu: str | None, failure: Failure) -> Advice:
    cuda = failure.setup.system.get("cuda")
    logged = (
        f" The log's CUDA {cuda} is not one." if gpu and cuda and toolkit_knows(cuda, gpu) is False else ""
    )
    example = (
        "" if gpu else " (11.1 for an RTX 30, 11.8 for an RTX 40, 12.8 for an RTX 50; below 13 for a GTX 10)"
    )
    return Advice(
        f"Give the program {cuda_for(gpu)}{example}: take a release or an image of it that is built with "
        "such a CUDA, or change the toolkit that it loads, which in conda is cudatoolkit or "
        f"cuda-version.{logged}",
        f"The program compiles its kernels with an NVRTC that does not know {gpu or 'this GPU'}.",
    )


def _unknown_to_torch(gpu: str, failure: Failure) -> Advice:
    """The arch comes from the GPU or from TORCH_CUDA_ARCH_LIST, so the log does not establish the GPU."""
    command = _first_build(gpu, failure, compiles=True)
    if command is None or torchs_cuda_knows(gpu, failure):
        return Advice(
            "Set TORCH_CUDA_ARCH_LIST to {arch} alone, also where setup.py sets it. If that is the "
            "arch that it refuses, upgrade the torch that the build uses.",
            f"The torch that ran the build does not know {gpu}.",
        )
    setting = (
        f'set TORCH_CUDA_ARCH_LIST to the newest arch that it and nvcc know, such as "{arch_before(gpu)}+PTX"'
    )
    if arch_before(gpu).partition(".")[0] == gpu[3:-1] and _torch_covers(gpu, failure) is not False:
        return Advice(f"To keep your torch, {setting}. Or install a torch that knows {gpu}: {command}.")
    return Advice(f"Install a torch that knows {gpu}: {command}. If your GPU is an older one, {setting}.")


def _torch_covers(gpu: str, failure: Failure) -> bool | None:
    """None unless every build that the log's torch may be gives the same answer."""
    torch = failure.setup.packages.get(TORCH)
    if torch is None:
        # Every build runs on Turing. Only those for CUDA 10 lack Ampere, and no Python after 3.10 has one.
        is_late = within(failure.setup.python or "", ">=3.11") or "TORCH_USE_CUDA_DSA" in failure.surroundings
        newest = HOPPER if is_late and not failure.on_jetson else TURING + 1
        return TURING <= gpu_order(gpu) < newest or None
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


def _target(gpu: str, failure: Failure) -> Target:
    return Target(gpu, None, failure.setup.platform or LINUX)


def _is_dropping(gpu: str | None, failure: Failure) -> bool:
    """Some of these builds still list an old GPU, although their libraries have begun to leave it out."""
    return toolkit_dropped("13.0", gpu or "") and numbers(failure.torch_cuda or "") >= _DROPS_OLD_GPUS


def torchs_cuda_knows(gpu: str, failure: Failure) -> bool:
    """False also where the log does not give torch's CUDA."""
    return bool(toolkit_knows(failure.torch_cuda or "0", gpu))
