"""A driver that is too old for a build, or only seems so."""

import re
from functools import cache

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.stacks import command_for
from gpumatrix.advice.explain.remedies.toolkits import NEWEST_MAJOR, USUAL_CUDA, drivers_cuda
from gpumatrix.files import read_data
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.drivers import paired_driver, runtime_floor, toolkit_dropped
from gpumatrix.verdicts.versions import numbers, public, within

_IMAGE_NEEDS = re.compile(r"unsatisfied condition: cuda>=(\d+\.\d)")
# The CUDA in an image's tag.
_TOOLKIT_NAMED = re.compile(r"(?:nvidia/cuda:|-cuda)(\d\d?\.\d)")
_INSUFFICIENT = re.compile(
    r"is insufficient|InsufficientDriver|INSUFFICIENT_DRIVER|(?i:error|failure|returned|code|err)\W{1,3}35\b"
)
_PTX_REFUSED = re.compile(r"unsupported toolchain|UNSUPPORTED_PTX|UnsupportedPtx|Unsupported \.version")
_PTX_VERSIONS = re.compile(r"Unsupported \.version (\d\.\d); current version is '(\d\.\d)")
# From this major on, a driver runs the compiled code of every toolkit of its own major.
_FIRST_WITH_MINOR_COMPATIBILITY = 11
_LATER_TOOLKITS_NAMED = 4
_REACH_THE_DRIVER = (
    "In a container, give it the GPU (`--gpus all`, or `--runtime nvidia` with NVIDIA_VISIBLE_DEVICES=all), "
    "and check that nvidia-smi works inside it. On a host, take CUDA's stubs and compat folders off the "
    "library path."
)
# By framework, the releases for each major of CUDA that is not the newest.
_BUILDS = {
    "ctranslate2": {11: "`pip install ctranslate2==3.24.0`, with faster-whisper 0.10.1"},
    "onnxruntime": {11: '`pip install "onnxruntime-gpu<1.19"`', 12: '`pip install "onnxruntime-gpu<1.27"`'},
    "cupy": {11: "cupy-cuda11x in place of your CuPy", 12: "cupy-cuda12x in place of your CuPy"},
    "tensorflow": {11: '`pip install "tensorflow[and-cuda]==2.14.*"`, under Python 3.10'},
    "tensorrt": {11: "tensorrt-cu11 in place of tensorrt", 12: "tensorrt-cu12 in place of tensorrt"},
    "jax": {12: "jax[cuda12] in place of jax[cuda13]"},
}


@cache
def _toolkits() -> dict[str, dict[str, str]]:
    """Oldest first."""
    data = read_data("drivers.toml")
    return {**data["early_toolkits"], **data["toolkits"]}


def _branches() -> dict[str, int]:
    """The driver branch that came out with each toolkit."""
    return {cuda: numbers(each["driver"])[0] for cuda, each in _toolkits().items()}


def _toolkits_up_to(driver: str) -> list[str]:
    # The branch decides, because its first release differs between Linux and Windows.
    return [cuda for cuda, branch in _branches().items() if branch <= numbers(driver)[0]]


def _line_of(cuda: str) -> str:
    """The toolkits that need the same driver: 12 for 12.4, but 10.1 for itself."""
    major = numbers(cuda)[0]
    return str(major) if major >= _FIRST_WITH_MINOR_COMPATIBILITY else cuda


def _update_for(cuda: str) -> str:
    floor = runtime_floor(_line_of(cuda)) or _toolkits().get(cuda, {}).get("driver")
    return f"update the driver to {floor} or newer" if floor else "update the driver"


def image_needs_newer_driver(failure: Failure) -> Advice | None:
    image = _IMAGE_NEEDS.search(failure.message)
    if image is None:
        return None
    cuda, driver = image[1], failure.setup.driver
    if driver and cuda in _toolkits_up_to(driver):
        return Advice(
            "Reboot the host, and update the NVIDIA Container Toolkit. `nvidia-container-cli info` shows the "
            "driver that it finds; `-e NVIDIA_DISABLE_REQUIRE=1` skips the check.",
            f"The image asks for CUDA {cuda}. Driver {driver} has that, so the toolkit may see another.",
        )
    needed = f" to {_toolkits()[cuda]['driver']} or newer" if cuda in _toolkits() else ""
    fix = _no_driver_helps(cuda, "use an image for an older CUDA", failure) or (
        f"Update the host's driver{needed}, or use an image for a CUDA no newer than the "
        "one that nvidia-smi shows on the host."
    )
    return Advice(fix, f"The image is built for CUDA {cuda}, and the host's driver is older.")


def _no_driver_helps(cuda: str, other_build: str, failure: Failure) -> str | None:
    """The fix where the CUDA that asks for a later driver has dropped the GPU too."""
    gpu = failure.setup.gpu or ""
    if not toolkit_dropped(cuda, gpu):
        return None
    return f"CUDA {numbers(cuda)[0]} has dropped {gpu}, so a later driver would not help: {other_build}."


def insufficient_driver(failure: Failure) -> Advice | None:
    """CUDA says the same of a driver that it cannot reach, so the logged driver's version decides."""
    if not _INSUFFICIENT.search(failure.line):
        return None
    driver, needed = failure.setup.driver, _cuda_of_build(failure)
    named = _TOOLKIT_NAMED.search(failure.surroundings)
    toolkit = named[1] if named else failure.setup.system.get("cuda")
    if driver is None:
        return _for_unknown_driver(needed or toolkit, failure)
    known = _toolkits_up_to(driver)
    runs = _line_of(known[-1]) if known else ""
    if toolkit and not needed and not _is_run_by(toolkit, runs):
        # A package may bring its own CUDA, so the machine's toolkit can accuse the driver but not clear it.
        needed = toolkit
    if _is_run_by(needed or str(NEWEST_MAJOR), runs):
        built = f" for CUDA {needed}" if needed else ""
        message = f"Driver {driver} is new enough{built}, so the program probably does not reach it."
        fix = f"{_REACH_THE_DRIVER} If nvidia-smi works where the program runs, try a later driver."
        return Advice(fix if needed else _REACH_THE_DRIVER, message, Cause.GPU_NOT_VISIBLE)
    other_build = _build_for(runs, failure)
    if needed:
        return Advice(
            _no_driver_helps(needed, other_build, failure)
            or f"Either {_update_for(needed)}, or {other_build}.",
            f"Driver {driver} is too old for CUDA {needed}.",
            Cause.DRIVER_TOO_OLD,
        )
    if toolkit:
        later = f"If a package brings its own later CUDA, update the driver, or {other_build}."
        steps = (_REACH_THE_DRIVER, later) if failure.setup.container else (later, _REACH_THE_DRIVER)
        return Advice(
            " ".join(steps),
            f"Driver {driver} runs the log's CUDA {toolkit}, so the program probably uses a later one, or "
            "does not reach the driver.",
        )
    return _for_unknown_build(driver, runs, other_build, failure)


def _is_run_by(cuda: str, runs: str) -> bool:
    return bool(runs) and numbers(_line_of(cuda)) <= numbers(runs)


def _cuda_of_build(failure: Failure) -> str | None:
    if failure.framework == "ctranslate2":
        return "11" if within(failure.installed("ctranslate2"), "<4") else "12"
    return failure.cuda_in_use


def _build_for(runs: str, failure: Failure) -> str:
    """Words for a build that the driver runs."""
    if not runs:
        return "use a CUDA from this driver's time"
    if numbers(runs)[0] < _FIRST_WITH_MINOR_COMPATIBILITY:
        return f"use a build for CUDA {runs} or older (under conda, pin cudatoolkit to such a version)"
    other_build = f"install a build for CUDA {runs}"
    if build := _BUILDS.get(failure.framework or "", {}).get(int(runs)):
        return f"{other_build}: {build}"
    uses_torch = TORCH in failure.setup.packages or TORCH in failure.surroundings.lower()
    if uses_torch and not failure.framework and (command := command_for(failure)):
        return f"{other_build}; for torch, {command}"
    return other_build


def _for_unknown_build(driver: str, runs: str, other_build: str, failure: Failure) -> Advice:
    if not runs:
        return Advice(f"Update the driver, or {other_build}.", f"Driver {driver} predates CUDA 7.")
    later = next(_line_of(cuda) for cuda in _toolkits() if not _is_run_by(cuda, runs))
    limit = f"builds for CUDA {runs} and older"
    too_old = f"Driver {driver} is older than this build needs, most likely: it runs {limit}."
    either = f"{_update_for(later)} (for CUDA {later}), or {other_build}"
    if numbers(runs)[0] < _FIRST_WITH_MINOR_COMPATIBILITY:
        # The build may be several toolkits ahead, so the next one's driver need not do.
        either = f"update the driver to the newest for the GPU, or {other_build}"
    dropped = _no_driver_helps(later, other_build, failure)
    fix = dropped or f"Either {either}."
    if failure.on_windows and not failure.setup.container:
        return Advice(fix, too_old, Cause.DRIVER_TOO_OLD)
    if failure.setup.container or numbers(runs)[0] >= int(USUAL_CUDA):
        return Advice(
            f"{_REACH_THE_DRIVER} " + (dropped or f"If the build is for a later CUDA, {either}."),
            f"Driver {driver} runs {limit}. Either the program does not reach it, or this is a later build.",
        )
    return Advice(
        f"{fix} If the build is that old already, check that nvidia-smi works where the program runs.",
        too_old,
        Cause.DRIVER_TOO_OLD,
    )


def _for_unknown_driver(cuda: str | None, failure: Failure) -> Advice | None:
    builds = _BUILDS.get(failure.framework or "", {})
    if not (builds or cuda):
        return None
    update = "update the driver (CUDA 12 needs 525, and CUDA 13 needs 580)"
    if cuda:
        update = f"{_update_for(cuda)} (for CUDA {cuda})"
    choices = "".join(f"; for CUDA {major}, {build}" for major, build in builds.items())
    return Advice(
        f"If `nvidia-smi` shows an older CUDA than the build's, {update}, or install a build for the CUDA "
        f"that it shows{choices}. If nvidia-smi fails there, install the driver, or start the container "
        "with `--gpus all`."
    )


def ptx_too_new(failure: Failure) -> Advice | None:
    """Unlike compiled code, PTX needs a driver as new as its own toolkit, whatever CUDA torch has."""
    if not _PTX_REFUSED.search(failure.message):
        return None
    compiled, later = _toolkits_around_limit(failure)
    if not later:
        return None
    limit = f"CUDA {compiled[-1]} or older" if compiled else "the CUDA that `nvidia-smi` shows"
    message = f"The driver compiles the PTX of {limit}, and this code comes from a later toolkit."
    if fix := _no_driver_helps(later[0], "compile or install {package} with an older CUDA", failure):
        return Advice(fix, message)
    later = [cuda for cuda in later if not toolkit_dropped(cuda, failure.setup.gpu or "")]
    needs = ", ".join(f"{_branches()[cuda]} for CUDA {cuda}" for cuda in later)
    return Advice(
        f"Update the driver, best to the newest, and at least to that of the code's CUDA ({needs}). Or keep "
        f"it, and compile or install {{package}} with {limit}. On a data-centre GPU, the later CUDA's "
        "cuda-compat on LD_LIBRARY_PATH does too.",
        message,
    )


def _toolkits_around_limit(failure: Failure) -> tuple[list[str], list[str]]:
    """The toolkits whose PTX the driver compiles, and the later ones that the code may come from."""
    toolkits, own = _toolkits(), failure.setup.system.get("cuda", "")
    if stated := _PTX_VERSIONS.search(failure.message):
        isas = {cuda: numbers(each["isa"]) for cuda, each in toolkits.items() if "isa" in each}
        compiled = [cuda for cuda, isa in isas.items() if isa <= numbers(stated[2])]
        later = [cuda for cuda, isa in isas.items() if isa >= numbers(stated[1])]
        return compiled, later[:1]
    if driver := failure.setup.driver:
        compiled = _toolkits_up_to(driver)
        later = [cuda for cuda in toolkits if cuda not in compiled]
        named = later[:_LATER_TOOLKITS_NAMED]
        # The list reaches as far as the machine's own toolkit, which most often made the code.
        if own in later[_LATER_TOOLKITS_NAMED:]:
            named.append(own)
        return compiled, named
    if own in toolkits and not failure.packages:
        # Without a traceback through a wheel, the code was most likely compiled on this machine.
        return [], [own]
    return [], []


def torch_needs_newer_driver(failure: Failure) -> Advice | None:
    cuda = drivers_cuda(failure)
    if cuda is None:
        return None
    runs, built_for = _line_of(cuda), failure.torch_cuda
    message = f"The NVIDIA driver supports CUDA up to {cuda}, and this torch is built for a later one."
    if built_for and not _is_run_by(built_for, runs):
        update = _update_for(built_for)
    elif runs == str(NEWEST_MAJOR - 1) and not built_for:
        built_for = str(NEWEST_MAJOR)
        update = _update_for(built_for)
    else:
        update = "update the driver to the newest for the GPU"
    other_build = f"install your torch release's build for CUDA {runs}"
    # The search knows no driver from before the catalog's builds, and would assume a current one.
    command = command_for(failure) if paired_driver(cuda) else None
    installed = public(failure.installed(TORCH))
    if "vllm" in failure.packages:
        # Its kernels are compiled for one build of torch, so torch cannot move alone.
        other_build = f"install a vLLM that is built for CUDA {runs}, with the torch that it pins"
    elif command and installed and f"torch=={installed}" in command:
        other_build += f": {command}"
    elif command and numbers(cuda)[0] >= _FIRST_WITH_MINOR_COMPATIBILITY:
        other_build += f", or else another release that has one: {command}"
    else:
        other_build += " or older, or else the nearest earlier release that has one"
    later = built_for or str(numbers(cuda)[0] + 1)
    return Advice(
        _no_driver_helps(later, other_build, failure) or f"Either {update}, or {other_build}.", message
    )
