"""A shared library that is missing: who asked for it, and whether to supply it or take another build."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.libraries.holders import (
    Holder,
    holders_of,
    supply_from_wheel,
    versions_with,
)
from gpumatrix.advice.explain.remedies.libraries.old_toolkits import from_old_toolkit
from gpumatrix.advice.explain.remedies.libraries.onnxruntime import provider_lacks_cuda
from gpumatrix.advice.explain.remedies.libraries.other_majors import WINDOWS_NAME, release_for_other_major
from gpumatrix.advice.explain.remedies.stacks import reinstall_torch
from gpumatrix.advice.explain.remedies.toolkits import (
    MAJORS_WITH_WHEELS,
    TORCH_WITH_CUDNN_9,
    USUAL_CUDA,
    cudnn_of_torch,
    find_or_install,
    library_path,
    likely_major,
    machine_rules_out,
    machines_cuda,
    may_extend_torch,
    only_off_the_path,
    search_for,
)
from gpumatrix.advice.explain.text import dotted
from gpumatrix.model.families import TORCH
from gpumatrix.model.target import LINUX_ARM, WINDOWS
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.nvidia import is_cuda_library
from gpumatrix.verdicts.versions import numbers, within

_FILE = re.compile(r"\blib[\w+-]+\.so(?:\.\d+)*|[\w-]+\.dll\b")
_IS_ABSENT = re.compile(
    r"""['"`]?(?:: cannot open|,? which is missing| is not found| was not found| not found)"""
)
# These messages come from the package itself, whatever the traceback says.
_ASKERS = {
    "onnxruntime-gpu": re.compile(r"onnxruntime", re.IGNORECASE),
    "ctranslate2": re.compile(r"whisper|ctranslate2|is not found or cannot be loaded", re.IGNORECASE),
}
# Other packages load cuDNN when they first compute, and torch when it is imported.
_OPENED_BY_TORCH = re.compile(r"libnccl|libcusparseLt|libnvshmem|ImportError: libcudnn\.so")
_BUILTINS = re.compile(r"libnvrtc-builtins\.so\.(\d+)\.(\d)|nvrtc-builtins64_(\d+)(\d)\.dll")
_TENSORRT = re.compile(
    r"libnv(?:infer|onnxparser)\w*\.so(?:\.(\d+(?:\.\d+)*))?|nv(?:infer|onnxparser)[a-z_]*(\d+)?\.dll"
)
_FIRST_TENSORRT_WITH_WHEELS = 10
_MOVED_TO_CUDA_13 = " If it is onnxruntime-gpu or vllm, their releases before 1.27 and 0.20 use CUDA 12."
# Most of their builds that use cuDNN 8 are for CUDA 11.
_CUDNN_8_WITH_CUDA_11 = ("onnxruntime-gpu", "paddlepaddle-gpu", "tensorflow", "mxnet")
_ALSO_IN_CUDA_10 = ("libcufft.so.10", "cufft64_10.dll")
# People who type a name out leave its underscore away.
_SPLIT_NAME = re.compile(r"\bcudnn (?=[a-z_]+64_\d)")


def missing_library(failure: Failure) -> Advice | None:
    if tensorrt := _missing_tensorrt(failure):
        return tensorrt
    file = _missing_file(failure)
    if file is None:
        return None
    if builtins := _BUILTINS.fullmatch(file):
        return _missing_builtins(file, dotted(builtins), failure)
    asker = _asker(failure)
    holders = holders_of(file)
    if not holders:
        return from_old_toolkit(file, asker, failure)
    if holders[0].distribution == TORCH:
        return None
    holder = _holder_for(holders, asker, likely_major(failure))
    shows_cuda = _shows_cuda(file)
    part = f"cuDNN {numbers(holder.first)[0]}" if "cudnn" in file else f"CUDA {holder.cuda}"
    belongs = f" which belongs to {part}," if shows_cuda or "cudnn" in file else ""
    if file in _ALSO_IN_CUDA_10:
        belongs = " which belongs to CUDA 10.1 to 11.8,"
    who = asker if asker and not failure.outside_python else "The program"
    message = f"{who} needs {file},{belongs} and the loader does not find it."
    obstacle = machine_rules_out(holder.cuda, failure) if shows_cuda else None
    if obstacle:
        message += f" Supplying it would not be enough: {obstacle}."

    fix = _fix_for(file, holder, asker, part if belongs else "CUDA", bool(obstacle), failure)
    return Advice(fix, message, Cause.LIBRARY_MISSING)


def _shows_cuda(file: str) -> bool:
    """Whether only one major of CUDA has a file of this name."""
    return len({holder.cuda for holder in holders_of(file)}) == 1


def _fix_for(
    file: str, holder: Holder, asker: str | None, part: str, is_ruled_out: bool, failure: Failure
) -> str:
    """`part` is what the file belongs to, and `is_ruled_out` says that the machine cannot run its CUDA."""
    if failure.outside_python:
        return _without_pip(file, part, failure, is_ruled_out)
    if asker == "onnxruntime-gpu" and "cudnn" not in file:
        return provider_lacks_cuda(holder.cuda, failure)
    if is_ruled_out:
        return _for_other_cuda(file, asker, failure)
    if asker == TORCH and _torch_uses_wheels(failure):
        return (
            f"pip's torch gets it from {holder.distribution}. If {search_for(file)} finds that wheel's copy, "
            "put its folder on LD_LIBRARY_PATH. If not, reinstall torch with its dependencies (no "
            f"--no-deps): {reinstall_torch(failure)}."
        )
    if asker == TORCH:
        return _without_pip(file, part, failure, is_ruled_out=False)
    may_be_torchs = not (asker or failure.framework or _shows_cuda(file))
    if may_be_torchs and _OPENED_BY_TORCH.search(failure.line) and _torch_uses_wheels(failure):
        return (
            "If `import torch` raises this, torch lacks the wheel that holds it. Reinstall torch with its "
            f"dependencies: {reinstall_torch(failure)}. For another package, supply it: "
            f"{supply_from_wheel(file, holder, failure)}"
        )
    if failure.framework in ("cupy", "ggml") and _shows_cuda(file):
        return _for_system_cuda(holder.cuda, failure)
    return _supply_or_move(file, holder, asker, failure)


def _torch_uses_wheels(failure: Failure) -> bool:
    """A vendor's or a compiled torch, and older ones for Arm, take their libraries from the system."""
    is_old = within(failure.installed(TORCH), "<1.13")
    return not (is_old or failure.torch_is_unreleased or failure.setup.platform in (WINDOWS, LINUX_ARM))


def _missing_tensorrt(failure: Failure) -> Advice | None:
    found = _TENSORRT.search(failure.line)
    # TensorFlow only tries TensorRT, and goes on without it.
    if found is None or "dynamic library '" in failure.line:
        return None
    release = found[1] or found[2]
    name, path = f"TensorRT {release}" if release else "TensorRT", library_path(failure)
    fix = (
        f"Put the lib folder of {name} on {path}, after installing it from NVIDIA if it is absent. If you "
        f"have another TensorRT, take or compile a build of the program for that one."
    )
    if release and numbers(release)[0] >= _FIRST_TENSORRT_WITH_WHEELS and not failure.outside_python:
        fix += f' `pip install "tensorrt-cu12=={release}.*"` puts it in site-packages, as tensorrt_libs.'
    if failure.framework == "onnxruntime":
        fix += " ONNX Runtime does without it if TensorrtExecutionProvider is left out of `providers`."
    return Advice(fix, f"The loader does not find {found[0]}, a library of {name}.", Cause.LIBRARY_MISSING)


def _missing_builtins(file: str, cuda: str, failure: Failure) -> Advice:
    """NVRTC has been loaded, so the file most often lies beside it, where the loader does not look."""
    holders = holders_of(file)
    if holders and not failure.outside_python:
        fix = f"Supply it: {supply_from_wheel(file, holders[0], failure)}"
    else:
        fix = (
            f"Put the folder of CUDA {cuda}'s NVRTC on {library_path(failure)}: the toolkit's, the conda "
            f"environment's or torch's lib. If the file there has no version in its name, copy it to {file}."
        )
    message = f"The NVRTC of CUDA {cuda} does not find its own {file}."
    return Advice(fix, message, Cause.LIBRARY_MISSING)


def _without_pip(file: str, part: str, failure: Failure, is_ruled_out: bool) -> str:
    other_build = "or compile a build of the program for a CUDA that this machine has."
    if is_ruled_out:
        return f"Take {other_build}"
    cudas = (part.removeprefix("CUDA "),) if part.startswith("CUDA ") and file not in _ALSO_IN_CUDA_10 else ()
    if "nccl" in file or "cusparseLt" in file:
        part = "NCCL" if "nccl" in file else "cuSPARSELt"
    elif failure.framework in ("onnxruntime", "ctranslate2") and "cuDNN" not in part:
        part += " with cuDNN"
    fix = find_or_install(file, cudas, f"install NVIDIA's {part}", failure)
    if failure.on_windows:
        fix += " The DLLs can also lie beside the program."
    return f"{fix} Or take {other_build}"


def _for_other_cuda(file: str, asker: str | None, failure: Failure) -> str:
    if asker == TORCH:
        return "Install a torch that suits the machine: {torch}."
    fix = "Install a build of {package} for a CUDA that suits the machine"
    releases = release_for_other_major(asker, file, failure)
    return f"{fix}: {releases}." if releases else f"{fix}."


def _for_system_cuda(cuda: str, failure: Failure) -> str:
    """These need several libraries, and look for them in a toolkit."""
    folder = "set CUDA_PATH to it" if failure.on_windows else "put its lib64 folder on LD_LIBRARY_PATH"
    toolkit = f"install NVIDIA's CUDA {cuda} toolkit if it is absent, and {folder}"
    if failure.framework == "ggml":
        return f"Either {toolkit}, or compile the program again with the CUDA that you have."
    if cuda == "11":
        supply = f"{toolkit}."
    else:
        supply = f'run `pip install "cupy-cuda{cuda}x[ctk]>=14"`, which brings its libraries, or {toolkit}.'
    has = likely_major(failure)
    if has == cuda:
        return f"To keep this CuPy, {supply}"
    is_known = has in MAJORS_WITH_WHEELS
    if is_known:
        lead, other = "Since the log shows", has
    else:
        lead, other = "If the machine has", "13" if cuda == "12" else "12"
    swap = (
        f"{lead} CUDA {other}, swap the builds: "
        f"`pip uninstall -y cupy-cuda{cuda}x && pip install cupy-cuda{other}x`."
    )
    if is_known or cuda == "11":
        return f"{swap} To keep this CuPy, {supply}"
    return f"To keep this CuPy, {supply} {swap}"


def _supply_or_move(file: str, holder: Holder, asker: str | None, failure: Failure) -> str:
    supply = supply_from_wheel(file, holder, failure)
    cuda = (failure.torch_cuda or "").partition(".")[0]
    is_installed = within(failure.installed(holder.distribution), versions_with(file, holder))
    is_cudnn_9 = "cudnn" in file and numbers(holder.first)[0] == 9
    shows_cuda = len(holders_of(file)) == 1 and "cudnn" not in file
    shares_torchs_cuda = shows_cuda and may_extend_torch(asker, failure)
    cudnn = failure.setup.system.get("cudnn", "")
    if "cudnn" in file and numbers(cudnn)[:1] == numbers(holder.first)[:1] and not is_installed:
        fix = only_off_the_path(file, f"cuDNN {cudnn}", f"supply it: {supply.removesuffix('.')}", failure)
    elif is_cudnn_9 and (with_torch := _torch_with_cudnn_9(failure)):
        fix = f"{with_torch} Or supply it: {supply}"
    elif shows_cuda and not (cuda or is_installed) and machines_cuda(failure).startswith(f"{holder.cuda}."):
        fix = find_or_install(file, (holder.cuda,), f"supply it: {supply.removesuffix('.')}", failure)
    elif is_installed or not shares_torchs_cuda or cuda == holder.cuda:
        is_guess = not (shows_cuda or "cudnn" in file or likely_major(failure))
        fix = f"Supply it{f', here for CUDA {holder.cuda}' if is_guess else ''}: {supply}"
        if is_cudnn_9 and not cuda and (asker in _ASKERS or not (asker or failure.framework)):
            fix += " A torch from 2.4 for CUDA 12 brings it too, if it is imported first."
    elif cuda:
        fix = (
            f"Your torch is built for CUDA {cuda}. Install the build of {{package}} for CUDA {cuda}, or a "
            f"torch for CUDA {holder.cuda}. As a makeshift, supply it: {supply}"
        )
    else:
        # An extension shares its CUDA with torch, so a second runtime is only a makeshift.
        fix = (
            f"If {{package}} extends torch, and torch.version.cuda is not {holder.cuda}.x, install or "
            f"compile its build for torch's CUDA, or take your torch's build for CUDA {holder.cuda}. "
            f"Otherwise supply it: {supply}"
        )
    return fix + _other_releases(file, asker, is_installed, failure)


def _other_releases(file: str, asker: str | None, is_installed: bool, failure: Failure) -> str:
    """Further sentences, on releases that do without the file."""
    sentences = ""
    # cuDNN's own messages do not say who loaded it.
    has_unknown_asker = "cudnn_" in file and not (asker or failure.framework)
    if has_unknown_asker and (for_whisper := release_for_other_major("ctranslate2", file, failure)):
        sentences += f" If the program uses faster-whisper, {for_whisper}."
    if asker is None and file == "libcudart.so.13":
        sentences += _MOVED_TO_CUDA_13
    if not is_installed and (releases := release_for_other_major(asker, file, failure)):
        sentences += f" Or change the release: {releases}."
    return sentences


def _holder_for(holders: list[Holder], asker: str | None, cuda: str) -> Holder:
    """Where the wheels of several CUDAs hold a file of this name, the one that suits the asker."""
    is_cudnn_9 = "cudnn" in holders[0].distribution and numbers(holders[0].first)[0] >= 9
    # ctranslate2 4 is built for CUDA 12 whatever torch is, and no onnxruntime-gpu with cuDNN 9 is for 11.
    if asker == "ctranslate2" or (asker != TORCH and is_cudnn_9 and cuda == "11"):
        cuda = USUAL_CUDA
    elif "cudnn" in holders[0].distribution and not is_cudnn_9 and asker in _CUDNN_8_WITH_CUDA_11:
        cuda = cuda or "11"
    by_cuda = {holder.cuda: holder for holder in holders}
    return by_cuda.get(cuda) or by_cuda.get(USUAL_CUDA, holders[-1])


def _torch_with_cudnn_9(failure: Failure) -> str:
    """Other packages often live on the cuDNN that torch has loaded."""
    if cudnn_of_torch(failure) != 8 or numbers(failure.torch_cuda or "") < (12,):
        return ""
    return (
        f"torch {failure.setup.packages[TORCH]} brings cuDNN 8, and from 2.4 it brings 9: run "
        f"{{torch:{TORCH_WITH_CUDNN_9}}}, and import torch first."
    )


def _missing_file(failure: Failure) -> str | None:
    """Loaders also name the file that asked, so the one that is said to be absent comes first."""
    message = _SPLIT_NAME.sub("cudnn_", failure.message)
    matches = list(_FILE.finditer(message))
    # Of several names that were tried for one library, only one may be a wheel's.
    matches.sort(key=lambda match: match.start() >= len(failure.line) or not holders_of(match[0]))
    matches.sort(key=lambda match: not _IS_ABSENT.match(message, match.end()))
    for match in matches:
        # A path means that the file was found, and one of its own dependencies was not.
        if match[0].endswith(".dll") and message[match.start() - 1] in "\\/":
            continue
        if holders_of(match[0]) or is_cuda_library(match[0]) or WINDOWS_NAME.match(match[0]):
            return match[0]
        if _IS_ABSENT.match(message, match.end()):
            return None
    return None


def _asker(failure: Failure) -> str | None:
    for name, mark in _ASKERS.items():
        if mark.search(failure.message) or (
            failure.package in (None, "faster-whisper", "onnxruntime") and mark.search(failure.surroundings)
        ):
            return name
    # CuPy's distribution is named for its CUDA, which the traceback does not show.
    if failure.framework == "cupy":
        return "CuPy"
    return "faiss-gpu" if failure.culprit == "faiss-cpu" else failure.culprit
