"""Fits a fix's sentences to the system that failed: drops what does not hold there, and adds its caveats."""

import re

from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.setup import AMPERE
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.drivers import gpu_limits, on_windows, toolkit_dropped

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")
_FOR_LINUX = re.compile(r"`(?:sudo|apt|ldd|ldconfig|dmesg|patchelf)\b|LD_LIBRARY_PATH|LD_PRELOAD|/usr/")
_ALSO_FOR_WINDOWS = re.compile(r"Windows|WSL|conda|pip install")
_FOR_WINDOWS = re.compile(r"On Windows(?![^.]*(?:Linux|macOS))")
_FOR_MACOS = re.compile(r"On macOS(?!.*(?:Linux|Windows))")
_LINUX_DRIVER = re.compile(r"(?<![\w.+=-])(?:[4-6]\d\d\.\d{2,3}\.\d\d|525)(?!\.?\d)")
_DRIVER_FOR_CUDA_12 = re.compile(
    r"^Update the driver to 5[\d.]+ or newer\. ?|(?<=Update the driver) \([^)]*5\d\d[^)]*\)"
)
_GPU_OPTIONS = {"singularity": "--nv", "apptainer": "--nv", "podman": "--device nvidia.com/gpu=all"}
_COMPOSE = re.compile(r"docker[ -]compose|compose\.ya?ml", re.IGNORECASE)
_GPU_IN_COMPOSE = (
    " In Compose, `--gpus all` is a device with `driver: nvidia`, `count: all` and `capabilities: [gpu]` "
    "under deploy.resources.reservations.devices."
)
_UNDONE_BY_UV = (
    " In a uv project, `uv run` puts the locked packages back: use `uv run --no-sync`, or make the change in "
    "pyproject.toml, with [tool.uv.sources] for another index."
)
_COLAB = re.compile(r"\bcolab\b|[ \"]/content/", re.IGNORECASE)
_OFFERS_BFLOAT16 = re.compile(r"(?<=fp16) or bfloat16|bfloat16 or (?=float32)")
_FIRST_WITH_BFLOAT16 = AMPERE


def fit_wording(fix: str, failure: Failure) -> str:
    if failure.capability and failure.capability < _FIRST_WITH_BFLOAT16:
        fix = _OFFERS_BFLOAT16.sub("", fix)
    if failure.cause is Cause.DRIVER_TOO_OLD:
        fix = _with_last_driver(fix, failure.setup.gpu or "")
    for engine, option in _GPU_OPTIONS.items():
        if engine in failure.surroundings.lower():
            fix = fix.replace("`--gpus all`", f"`{option}`")
    fix = _with_caveats(fix, failure)
    if failure.framework:
        fix = fix.replace("TORCH_CUDA_ARCH_LIST", "its list of CUDA archs")
    if failure.on_windows:
        fix = _LINUX_DRIVER.sub(lambda found: on_windows(found[0]), fix)
    sentences = _SENTENCE_END.split(fix)
    kept = [sentence for sentence in sentences if not _is_for_other_system(sentence, failure)]
    # The first sentence is the cure itself, and the rest make no sense without it.
    return " ".join(kept) if kept[:1] == sentences[:1] else fix


def _with_caveats(fix: str, failure: Failure) -> str:
    """Adds what a step needs besides under Compose, WSL, Colab, a container or uv."""
    if "`--gpus all`" in fix and _COMPOSE.search(failure.surroundings):
        fix += _GPU_IN_COMPOSE
    if failure.setup.wsl and failure.cause is Cause.DRIVER_TOO_OLD and fix and "WSL" not in fix:
        fix += " In WSL, the driver to update is that of Windows; install none inside."
    if "unset LD_LIBRARY_PATH" in fix and _COLAB.search(failure.surroundings):
        fix += " On Colab, keep /usr/lib64-nvidia on that path, since it holds the driver."
    if failure.setup.container and "export LD_LIBRARY_PATH" in fix and "container" not in fix:
        fix += " In a container, do this in its image, not on the host."
    if "pip install" in fix and failure.in_uv_project:
        fix += _UNDONE_BY_UV
    return fix


def _with_last_driver(fix: str, gpu: str) -> str:
    """A driver for CUDA 12 would leave such a GPU without any."""
    if not (fix and toolkit_dropped("12.0", gpu)):
        return fix
    for limit in gpu_limits(gpu, ()):
        if last := limit.drivers.ceiling:
            lead = f"No driver after R{last} supports {gpu}, so stop there, with a build for an older CUDA."
            return f"{lead} {_DRIVER_FOR_CUDA_12.sub('', fix)}".strip()
    return fix


def _is_for_other_system(sentence: str, failure: Failure) -> bool:
    # A container runs Linux on any host, and may need a change on a Windows host.
    if failure.setup.container:
        return False
    if failure.setup.platform and not failure.setup.on_macos and _FOR_MACOS.match(sentence):
        return True
    if failure.on_windows:
        return bool(_FOR_LINUX.search(sentence)) and not _ALSO_FOR_WINDOWS.search(sentence)
    return not failure.setup.may_be_windows and bool(_FOR_WINDOWS.match(sentence))
