"""Holds a signature's guess against the GPU, the driver and the torch that the log shows."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.toolkits import NEWEST_MAJOR
from gpumatrix.advice.explain.setup import ADA, AMPERE, HOPPER, TURING
from gpumatrix.advice.explain.signatures import Signature
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.drivers import first_toolkit, paired_driver
from gpumatrix.verdicts.torch_builds import cuda_of
from gpumatrix.verdicts.versions import local_label, numbers

# Code that asks for an A100 refuses the other GPUs of its generation, so only Hopper is sure to do.
_GENERATIONS = {
    "volta": 70,
    "turing": TURING,
    "ampere": AMPERE,
    "ada": ADA,
    "a100": HOPPER,
    "h100": HOPPER,
    "hopper": HOPPER,
}
_GENERATION = re.compile(rf"\b({'|'.join(_GENERATIONS)})\b")
_CAPABILITY = re.compile(
    r"(?:sm|compute)[_ ]?(\d\d?)(\d)(?!\d)|(?:capability|arch)\D{0,20}?(1?\d)(?:\.|, )?(\d)(?!\d)"
)
_DEMANDS = re.compile(r"(?:requires?|needs?|at least|minimum)[a-z .]{0,25}$")
_ALTERNATIVES = re.compile(r"\d (?:or|\|\|) (?:is_)?sm|ampere(?:,| or) (?:ada|hopper)")
# From Ada on, a GPU has every data type and instruction that ordinary programs use.
_HAS_ALL_USUAL_FEATURES = ADA
_NEWEST_CUDA = f"{NEWEST_MAJOR}.0"
_CUDA_OF_TRITON = "12.0"
_NEED_NVIDIA = (Cause.GPU_NOT_VISIBLE, Cause.DRIVER_TOO_OLD, Cause.ARCH_NOT_BUILT, Cause.ARCH_TOO_OLD)
_HIDDEN_GPU = (
    "unset CUDA_VISIBLE_DEVICES, also where the script sets it, and start a container with `--gpus all`. "
    "If `nvidia-smi` fails there, reboot or reinstall the driver. `gpumatrix doctor` shows the reason."
)


def open_causes(signature: Signature, failure: Failure) -> tuple[Cause, ...]:
    """The signature's other causes, without those that the facts rule out."""
    if _has_no_nvidia_gpu(signature, failure):
        return ()
    ruled_out = set(_NEED_NVIDIA) if failure.setup.amd else set()
    if (failure.capability or 0) >= _HAS_ALL_USUAL_FEATURES:
        ruled_out.add(Cause.ARCH_TOO_OLD)
    if _driver_suffices(failure):
        ruled_out.add(Cause.DRIVER_TOO_OLD)
    if signature.cause is Cause.GPU_NOT_VISIBLE and _cuda_torch(failure):
        ruled_out.add(Cause.CPU_BUILD)
    return tuple(cause for cause in signature.also if cause not in ruled_out)


def overrule(signature: Signature, failure: Failure) -> Advice | None:
    """Other advice, where the facts contradict the signature's own."""
    return (
        _has_no_nvidia_gpu(signature, failure)
        or _gpu_is_new_enough(signature, failure)
        or _driver_is_new_enough(signature, failure)
        or _torch_has_cuda(signature, failure)
    )


def _has_no_nvidia_gpu(signature: Signature, failure: Failure) -> Advice | None:
    is_cuda_library = signature.cause is Cause.LIBRARY_MISMATCH and signature.role == "symptom"
    if not (signature.cause in _NEED_NVIDIA or is_cuda_library):
        return None
    on_macos = failure.setup.on_macos
    if signature.cause is Cause.ARCH_TOO_OLD and (failure.setup.amd or on_macos):
        return Advice(
            "Turn that kernel or data type off: compute in float32, with plain attention and without "
            "quantization or torch.compile. gpumatrix judges only NVIDIA's stack.",
            f"The log shows {'macOS' if on_macos else 'an AMD GPU'}, where the program lacks this feature.",
        )
    if failure.setup.amd:
        return Advice(
            "The log shows an AMD GPU, for which NVIDIA's drivers and builds do not help. Follow the "
            "application's instructions for AMD, or run it on the CPU. gpumatrix judges only NVIDIA's stack."
        )
    if on_macos:
        return Advice(
            'macOS has no CUDA. Set the device to "mps" or "cpu", and leave out the packages that need CUDA.'
        )
    return None


def _gpu_is_new_enough(signature: Signature, failure: Failure) -> Advice | None:
    if signature.needs_gpu is None or failure.capability is None:
        return None
    if failure.capability < (_capability_asked_for(failure) or signature.needs_gpu):
        return None
    gpu = str(failure.setup.gpu)
    message = f"{gpu} is not too old for this"
    if Cause.LIBRARY_MISMATCH in signature.also:
        return Advice(
            "First {unset_library_path}. If it stays, upgrade the framework, or compute in fp32. "
            "`gpumatrix doctor` shows which libraries are loaded.",
            f"{message}, so the CUDA library is probably older than the GPU, or from another release.",
            Cause.LIBRARY_MISMATCH,
        )
    return Advice(
        "Upgrade {package}, or choose another kernel or data type. If it compiles its kernels, point "
        f"CUDA_HOME and PATH at an nvcc that knows the GPU (CUDA {first_toolkit(gpu) or 11} or later), and "
        "set TORCH_CUDA_ARCH_LIST to {arch} alone. Beside an older GPU, choose this one with "
        "CUDA_VISIBLE_DEVICES.",
        f"{message}, so the code probably does not recognise it, or was built for other GPUs.",
        Cause.ARCH_NOT_BUILT,
    )


def _capability_asked_for(failure: Failure) -> int | None:
    line = failure.line.lower()
    asked = [_GENERATIONS[name] for name in _GENERATION.findall(line)]
    for found in _CAPABILITY.finditer(line):
        capability = int("".join(filter(None, found.groups())))
        # A message often gives the GPU's own capability too.
        if capability != failure.capability or _DEMANDS.search(line[: found.start()]):
            asked.append(capability)
    # Of alternatives, such as "Ampere or Hopper", the oldest is enough.
    return (min if _ALTERNATIVES.search(line) else max)(asked, default=None)


def _driver_suffices(failure: Failure) -> bool:
    # Beside a torch for CUDA 11, Triton still compiles with a ptxas of CUDA 12.
    needed = paired_driver(max(failure.cuda_in_use or _NEWEST_CUDA, _CUDA_OF_TRITON, key=numbers))
    driver = failure.setup.driver
    return bool(needed and driver and numbers(driver)[0] >= numbers(needed)[0])


def _driver_is_new_enough(signature: Signature, failure: Failure) -> Advice | None:
    """A kernel may come from a later toolkit than torch's, so the driver is demoted and not cleared."""
    if not (signature.cause is Cause.DRIVER_TOO_OLD and signature.otherwise and _driver_suffices(failure)):
        return None
    built = f"torch's CUDA {failure.cuda_in_use}" if failure.cuda_in_use else f"CUDA {_NEWEST_CUDA}"
    return Advice(
        f"{signature.otherwise} Update the driver only if the code comes from a later CUDA than "
        "`nvidia-smi` shows.",
        f"Driver {failure.setup.driver} is new enough for {built}, so it is probably not at fault.",
        signature.also[0],
    )


def _cuda_torch(failure: Failure) -> str | None:
    torch = failure.installed(TORCH)
    return torch if cuda_of(local_label(torch)) and not failure.framework else None


def _torch_has_cuda(signature: Signature, failure: Failure) -> Advice | None:
    torch = _cuda_torch(failure)
    blames_torch = "{torch}" in signature.fix and Cause.CPU_BUILD in (signature.cause, *signature.also)
    if not (torch and blames_torch):
        return None
    if signature.cause is Cause.CPU_BUILD and Cause.GPU_NOT_VISIBLE not in signature.also:
        return Advice(
            'Run `python -c "import torch; print(torch.__version__)"` with the program\'s own Python. If '
            f"that shows no +cu: {signature.fix}",
            f"The log shows torch {torch}, a CUDA build, so the program may have run with another.",
        )
    if signature.cause not in (Cause.GPU_NOT_VISIBLE, Cause.CPU_BUILD):
        return None
    if _driver_suffices(failure):
        return Advice(
            f"Keep torch, {_HIDDEN_GPU}",
            f"torch {torch} is a CUDA build that suits the driver, so the GPU is probably hidden from it.",
            Cause.GPU_NOT_VISIBLE,
        )
    fix = (
        f"If `nvidia-smi` shows an older CUDA than {failure.torch_cuda}, update the driver, or install a "
        f"torch for the CUDA that it shows. Otherwise {_HIDDEN_GPU}"
    )
    if signature.cause is Cause.CPU_BUILD:
        message = f"torch {torch} is a CUDA build, so unless the CPU was asked for, it sees no GPU."
        return Advice(fix, message, Cause.GPU_NOT_VISIBLE)
    return Advice(fix)
