"""A GPU that is unknown to what compiles for it at run time: NVRTC, or torch's builder of extensions."""

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.gpus.kernels import cuda_for
from gpumatrix.advice.explain.remedies.gpus.toolchain import arch_before
from gpumatrix.advice.explain.remedies.gpus.torch_for_gpu import (
    first_build,
    other_torch,
    torch_covers,
    torchs_cuda_knows,
)
from gpumatrix.verdicts.drivers import toolkit_dropped, toolkit_knows

_RECENT_GPUS = {"sm_89": "an RTX 30, RTX 40 or H100", "sm_120": "an RTX 50"}


def unknown_to_nvrtc(gpu: str | None, failure: Failure) -> Advice | None:
    without = "If TorchScript raised it, PYTORCH_JIT=0 does without compiling."
    if gpu is None:
        steps = []
        for example, words in _RECENT_GPUS.items():
            if torchs_cuda_knows(example, failure):
                continue
            # Nobody runs a GPU with a Python for which no torch covers it.
            if (command := first_build(example, failure, compiles=True)) and "in place of" not in command:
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
            f"{other_torch(gpu, failure)} {without}",
            f"The NVRTC that was loaded cannot compile for {gpu}, most often because it has dropped it.",
        )
    if command := first_build(gpu, failure, compiles=True):
        fix = f"Install a torch whose CUDA knows {gpu}: {command}. {without}"
        return Advice(fix, f"The NVRTC that torch loaded cannot compile for {gpu}.")
    return None


def unknown_to_other_nvrtc(gpu: str | None, failure: Failure) -> Advice:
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


def unknown_to_torch(gpu: str, failure: Failure) -> Advice:
    """The arch comes from the GPU or from TORCH_CUDA_ARCH_LIST, so the log does not establish the GPU."""
    command = first_build(gpu, failure, compiles=True)
    if command is None or torchs_cuda_knows(gpu, failure):
        return Advice(
            "Set TORCH_CUDA_ARCH_LIST to {arch} alone, also where setup.py sets it. If that is the "
            "arch that it refuses, upgrade the torch that the build uses.",
            f"The torch that ran the build does not know {gpu}.",
        )
    setting = (
        f'set TORCH_CUDA_ARCH_LIST to the newest arch that it and nvcc know, such as "{arch_before(gpu)}+PTX"'
    )
    if arch_before(gpu).partition(".")[0] == gpu[3:-1] and torch_covers(gpu, failure) is not False:
        return Advice(f"To keep your torch, {setting}. Or install a torch that knows {gpu}: {command}.")
    return Advice(f"Install a torch that knows {gpu}: {command}. If your GPU is an older one, {setting}.")
