"""A build that has no code for the GPU: decides whether torch, an extension or the program is to change."""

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
from gpumatrix.advice.explain.remedies.gpus.torch_for_gpu import (
    is_dropping,
    other_torch,
    torch_covers,
    torchs_cuda_knows,
)
from gpumatrix.advice.explain.remedies.gpus.unknown_archs import (
    unknown_to_nvrtc,
    unknown_to_other_nvrtc,
    unknown_to_torch,
)
from gpumatrix.advice.explain.setup import BLACKWELL
from gpumatrix.model.families import TORCH
from gpumatrix.model.stack import CPU, gpu_order
from gpumatrix.verdicts.drivers import first_toolkit, toolkit_dropped
from gpumatrix.verdicts.torch_builds import cuda_of
from gpumatrix.verdicts.versions import local_label

_TORCH_COMPLAINS = re.compile(
    r"PyTorch install|version of PyTorch|PyTorch no longer|PyTorch release|compute capability \(CC\)"
    r"|PyTorch with a following|published PyTorch|minimum cuda capability"
)
_NO_CODE = re.compile(
    rf"no kernel image|NoKernelImage|NO_BINARY_FOR_GPU|invalid device function|{_TORCH_COMPLAINS.pattern}"
)
# An extension reports the place in its own source, or names its own function.
_IN_AN_EXTENSION = re.compile(
    r" at (?!\S*(?:aten|THC|ATen|caffe2|c10))\S{1,300}\.cu\b"
    r"|^(?:[Ee]rror in \w+|CUDA kernel failed|cudaCheckError)"
)
_LIBRARY_FAILED = re.compile(r"CU(?:BLAS|DNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)")
_NEEDS_TORCH = re.compile(r"torch==|Keep torch|[Ii]nstall (?:a )?torch")
_UNKNOWN_ARCH = re.compile(r"Unknown CUDA arch \((\d\d?)\.(\d)")
_NVRTC_COMPLAINS = "invalid value for --gpu-arch"


def no_code_for_gpu(failure: Failure) -> Advice | None:
    gpu = failure.setup.gpu if failure.setup.gpu != CPU else None
    if (arch := _UNKNOWN_ARCH.search(failure.line)) and first_toolkit(f"sm_{arch[1]}{arch[2]}"):
        return unknown_to_torch(f"sm_{arch[1]}{arch[2]}", failure)
    with_torch = uses_torch(failure)
    is_of_nvrtc = _NVRTC_COMPLAINS in failure.line
    if is_of_nvrtc and with_torch is False:
        return unknown_to_other_nvrtc(gpu, failure)
    if "compatible tinycudann" in failure.line:
        return for_extension("tinycudann", gpu, True, failure)
    if not (is_of_nvrtc or _NO_CODE.search(failure.line)):
        return None
    advice = unknown_to_nvrtc(gpu, failure) if is_of_nvrtc else _no_code(gpu, failure)
    if advice and with_torch is None and _NEEDS_TORCH.search(advice.fix):
        return Advice(
            f"The log does not show torch, but this most often comes from it. {advice.fix} If the program "
            f"does not use torch, take a release of it that is built with {cuda_for(gpu)}."
        )
    return advice


def _no_code(gpu: str | None, failure: Failure) -> Advice:
    covered = torch_covers(gpu, failure) if gpu else None
    if _TORCH_COMPLAINS.search(failure.surroundings):
        return _torch_lacks_code(gpu, covered, failure)
    if covered is False and not failure.framework:
        return Advice(
            f"{other_torch(gpu, failure)} Then rebuild any extension that you compiled.{_in_image(failure)}"
        )
    extension, with_torch = extension_that_failed(failure), uses_torch(failure)
    is_invalid_function = "invalid device function" in failure.line
    if is_invalid_function and (extension or with_torch) and "/THC/" not in failure.line:
        return Advice(
            f"Most often {extension or 'an extension'} was compiled with another CUDA than torch's, or for "
            f"another GPU. Make `nvcc --version` match torch.version.cuda, {REBUILD}. If {TRY_TORCH} fails "
            "too, torch itself needs a build for the GPU."
        )
    if extension:
        return for_extension(extension, gpu, covered, failure)
    if with_torch is False or (with_torch is None and is_invalid_function):
        return Advice(for_program(gpu, failure))
    return _torch_or_extension(gpu, covered, failure)


def _torch_lacks_code(gpu: str | None, covered: bool | None, failure: Failure) -> Advice:
    """torch itself has said that it does not support the GPU."""
    torch = failure.installed(TORCH)
    if covered and cuda_of(local_label(torch)) and not is_dropping(gpu, failure):
        return Advice(
            'Run `python -c "import torch; print(torch.__file__, torch.cuda.get_arch_list())"` with the '
            "program's own Python, and install that build there. A launcher may reinstall its own torch.",
            f"torch {torch} covers {gpu}, so the program probably ran with another torch.",
        )
    fix = other_torch(gpu, failure)
    if gpu == "sm_50" and "no longer" in failure.line and "minimum" not in failure.surroundings:
        fix += " If it is torch 0.3, which left this GPU out too, take 0.4.1."
    return Advice(fix + _in_image(failure))


def _in_image(failure: Failure) -> str:
    return " In a container, take or build an image with that torch." if failure.setup.container else ""


def _torch_or_extension(gpu: str | None, covered: bool | None, failure: Failure) -> Advice:
    """The log names no extension, so the fix begins with whichever of the two is likelier."""
    torch = failure.installed(TORCH)
    if is_dropping(gpu, failure):
        return Advice(f"{other_torch(gpu, failure)} If an extension failed and not torch, {REBUILD}.")
    if _IN_AN_EXTENSION.search(failure.line):
        return Advice(f"The kernel is an extension's: {REBUILD}.")
    if covered:
        which = f"torch {torch}" if torch else "Any torch of that time"
        return Advice(
            "Keep torch. Upgrade or turn off the extension that failed, such as xformers or flash-attn. If "
            f"you compiled it, {REBUILD}. "
            "`gpumatrix doctor` shows which file lacks the code, and whether this torch is the one in use.",
            f"{which} covers {gpu}, so the kernel that lacks code for it is probably an extension's.",
        )
    is_newest = gpu and not torch and gpu_order(gpu) >= BLACKWELL
    if is_newest or failure.on_jetson or toolkit_dropped("12.0", gpu or ""):
        return Advice(f"{other_torch(gpu, failure)} If {TRY_TORCH} works, it is an extension's: {REBUILD}.")
    return Advice(
        f"The log does not say whose kernel it is. If {TRY_TORCH} works, it is an extension's: {REBUILD}. "
        f"If it fails, it is torch's. {other_torch(gpu, failure)}"
    )


def failed_though_covered(failure: Failure) -> Advice | None:
    """Another torch is no cure for cuBLAS or cuDNN where the installed one is made for the GPU."""
    gpu = failure.setup.gpu or ""
    if not (_LIBRARY_FAILED.search(failure.line) and first_toolkit(gpu) and torch_covers(gpu, failure)):
        return None
    if TORCH not in failure.setup.packages or not torchs_cuda_knows(gpu, failure):
        return None
    return Advice(
        f"torch {failure.setup.packages[TORCH]} covers {gpu}, so keep it. Lower the batch size, and run once "
        "on the CPU or with CUDA_LAUNCH_BLOCKING=1 to find a label or token id out of range. If it stays, "
        "{unset_library_path}; `gpumatrix doctor` shows mixed libraries."
    )
