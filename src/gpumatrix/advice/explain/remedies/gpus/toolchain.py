"""Compilers that do not fit torch, the GPU or each other, and the versions that do."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.toolkits import NEWEST_MAJOR, gpu_rules_out
from gpumatrix.advice.explain.setup import TURING
from gpumatrix.advice.explain.text import first_match
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.drivers import first_toolkit, toolkit_dropped
from gpumatrix.verdicts.versions import numbers

_TWO_TOOLKITS = (
    re.compile(r"detected CUDA version \((\d+\.\d+)\) mismatches.{0,80}?\((\d+\.\d+)\)"),
    re.compile(r"detected CUDA version \(%s\).{0,200}?(\d+\.\d+)\W{1,4}(\d+\.\d+)"),
    re.compile(r"Installed CUDA version (\d+\.\d+) does not match.{0,60}?with (\d+\.\d+)"),
)
_ARCH = re.compile(
    r"(?:architecture|Value) ['\u2018`](?:compute|sm)_(\d+)([af]?)\b|ptxas does not support CC (\d+\.\d)"
)
_NVCC_IN_TOOLKIT = re.compile(r"(?i)cuda(?:-|[/\\]+v)(\d\d?\.\d)[/\\]+bin[/\\]+nvcc")
_NEWEST_GCC = re.compile(r"gcc versions later than (4\.\d|\d+)")
_GCC_LIMIT = re.compile(r"g\+\+.{0,40}maximum required version by CUDA.{0,160}?<(=?) ?(\d+)(\.0\.0)?")
# An error in the system's own headers, and the last gcc whose headers an older nvcc can read.
_HEADERS_TOO_NEW = {"parameter packs not expanded": 10, "__builtin_dynamic_object_size": 11, "_Float": 12}
_COMMON_ARCHS = ("9.0", "8.6", "8.0", "7.5", "7.0", "6.1", "5.2")
_ISOLATED_TORCH = re.compile(r"(?:pip-build-env-|builds-v\d)\S{1,200}torch[/\\]+utils[/\\]+cpp_extension")
_OLDEST_WORTH_KEEPING = (11,)
_FIRST_ON_CONDA = (11, 3)
_MAJORS = range(9, NEWEST_MAJOR + 1)
# data/drivers.toml gives the first toolkit from Turing on. Source: the release notes of these toolkits.
_FIRST_TOOLKIT_BEFORE_TURING = {5: "7.0", 6: "8.0", 7: "9.0"}
_FIRST_WITH_SUFFIX = {"a": "12.0", "f": "12.9"}
# Current distributions have no older gcc.
_OLDEST_GCC_AT_HAND = 9
_OLDEST_GCC_ON_CONDA = 8
_WITHOUT_APT = re.compile(r"(?i)fedora|red ?hat|centos|rocky|\barch ?linux|manjaro|suse")
_FERMI = 20


def install_toolkit(failure: Failure, cuda: str | None = None) -> str:
    """Words that tell how to get this toolkit, or else torch's."""
    cuda = cuda or failure.torch_cuda
    if failure.setup.jetson:
        return "install JetPack's CUDA with `apt install nvidia-jetpack`, and put /usr/local/cuda/bin on PATH"
    if cuda is None:
        return (
            "install NVIDIA's whole CUDA toolkit (in a container, take a `devel` image), for an extension of "
            "torch in the version that `torch.version.cuda` gives"
        )
    if failure.on_windows:
        return f"install NVIDIA's CUDA toolkit {cuda}, and point CUDA_HOME, CUDA_PATH and PATH at it"
    if failure.setup.container and not failure.setup.conda:
        return f"build in a `devel` image of nvidia/cuda {cuda}"
    if numbers(cuda) < _FIRST_ON_CONDA:
        return f"install the CUDA toolkit {cuda} from NVIDIA's installer, and point CUDA_HOME and PATH at it"
    return (
        f"install the CUDA toolkit {cuda}, as with `conda install -c nvidia/label/cuda-{cuda}.0 "
        f"cuda-toolkit`, and point CUDA_HOME and PATH at it ($CONDA_PREFIX, or /usr/local/cuda-{cuda} from "
        "NVIDIA's installer)"
    )


def other_toolkit(failure: Failure) -> Advice | None:
    match = first_match(_TWO_TOOLKITS, failure.message)
    if match is None:
        return None
    nvcc, torch = match.groups()
    major = numbers(nvcc)[0]
    toolkit = install_toolkit(failure, torch)
    other_torch = f"install a torch that is built for CUDA {major}, of the same release if there is one"
    fix = f"To make them agree, {toolkit}."
    if _ISOLATED_TORCH.search(failure.surroundings) or failure.torch_cuda not in (None, torch):
        fix = (
            "The installer seems to have fetched a torch of its own for this build. Add "
            f"--no-build-isolation, so that it uses yours. If yours is for CUDA {torch} too, {toolkit}."
        )
    elif major == numbers(torch)[0]:
        if "Installed CUDA" in match[0]:
            fix += " Within one major, `export DS_SKIP_CUDA_CHECK=1` lets a recent DeepSpeed go on."
    elif reason := gpu_rules_out(torch, failure):
        fix = f"Keep the toolkit, and {other_torch}: {reason}."
    elif numbers(torch) < _OLDEST_WORTH_KEEPING <= numbers(nvcc):
        fix = f"Keep the toolkit, and {other_torch}. Or, on a GPU before Ampere, {toolkit}."
    elif numbers(nvcc) >= _OLDEST_WORTH_KEEPING and not gpu_rules_out(nvcc, failure):
        fix += f" Or keep the toolkit, and {other_torch}."
    return Advice(fix, f"The nvcc that was found is from CUDA {nvcc}, and torch was built with {torch}.")


def arch_before(gpu: str, cuda: str = "") -> str:
    """The newest common arch that a toolkit can know which does not know this GPU, and is `cuda` if given."""
    needed = numbers(first_toolkit(gpu) or "")
    for arch in _COMMON_ARCHS:
        first = numbers(_first_toolkit(int(arch.replace(".", ""))) or "")
        if first < needed and (not cuda or first <= numbers(cuda)):
            return arch
    return _COMMON_ARCHS[-1]


def _first_toolkit(arch: int) -> str | None:
    return first_toolkit(f"sm_{arch}") or _FIRST_TOOLKIT_BEFORE_TURING.get(arch // 10)


def unknown_arch(failure: Failure) -> Advice | None:
    match = _ARCH.search(failure.line)
    if match is None:
        return None
    arch = int(match[1] or match[3].replace(".", ""))
    gpu = f"sm_{arch}"
    if arch < TURING or toolkit_dropped(str(NEWEST_MAJOR), gpu):
        return _old_arch(arch, failure)
    if not (first := first_toolkit(gpu)):
        return None
    first = max(first, _FIRST_WITH_SUFFIX.get(match[2], first), key=numbers)
    message = f"The CUDA compiler that ran is older than {first}, the first that knows {gpu}{match[2] or ''}."
    return Advice(_for_new_arch(arch, first, failure), message, Cause.TOOLCHAIN)


def _cuda_of_nvcc(failure: Failure) -> str:
    """The path of the nvcc that ran is better evidence than the CUDA that the reporter believes in."""
    ran = _NVCC_IN_TOOLKIT.search(failure.surroundings)
    return ran[1] if ran else failure.setup.system.get("cuda", "")


def _old_arch(arch: int, failure: Failure) -> Advice:
    """Toolkits on either side of an old GPU's time do not know it."""
    gpu = f"sm_{arch}"
    dropped = next((major for major in _MAJORS if toolkit_dropped(str(major), gpu)), _MAJORS[0])
    first = _first_toolkit(arch)
    cuda = numbers(_cuda_of_nvcc(failure) or failure.torch_cuda or "")
    fix = (
        f"Take {gpu} out of the build's list: delete compute_{arch} from its Makefile, CMakeLists.txt or "
        "setup.py, or set CMAKE_CUDA_ARCHITECTURES or TORCH_CUDA_ARCH_LIST to your GPU alone."
    )
    if first is None or cuda >= (dropped,):
        message = f"This CUDA compiler has dropped {gpu}."
        older = f"use a toolkit before CUDA {dropped}" if arch >= _FERMI else "use CUDA 6.5"
    elif cuda and cuda < numbers(first):
        message = f"This CUDA compiler is too old for {gpu}."
        older = f"use CUDA {first} or later"
    else:
        message = (
            f"CUDA {first} to {dropped - 1} know {gpu}, so the compiler that ran is older or newer than "
            "those."
        )
        older = "use a toolkit in that range; `nvcc --version` shows which is found"
    if failure.capability == arch:
        return Advice(f"That is your GPU, so {older}.", message, Cause.TOOLCHAIN)
    return Advice(f"{fix} If that is your GPU, {older}.", message, Cause.TOOLCHAIN)


def _for_new_arch(arch: int, first: str, failure: Failure) -> str:
    # Triton asks for the variant of an arch that ends in `a`.
    if "ptxas" in failure.line and ("triton" in failure.surroundings.lower() or f"{arch}a'" in failure.line):
        return (
            f"Triton has a ptxas of its own: point TRITON_PTXAS_PATH at that of CUDA {first} or later, or "
            "upgrade torch and triton together. For another compiler, put that toolkit first on PATH."
        )
    if "does not support CC" in failure.line:
        return (
            f"Put the ptxas of CUDA {first} or later first on PATH, as with `conda install -c nvidia "
            f"cuda-nvcc={max(first, '11.3', key=numbers)}`. Until then the driver compiles in its place, "
            "which is slower and may fail."
        )
    if failure.capability and failure.capability < arch:
        return (
            f"Your GPU does not need it: delete compute_{arch} and later ones from the build's Makefile, "
            "CMakeLists.txt or setup.py, or set its list of archs to {arch} alone. "
            f"Or use CUDA {first} or later."
        )
    torch, cuda = failure.torch_cuda or first, _cuda_of_nvcc(failure)
    # torch refuses to build an extension with another major than its own.
    wanted = max(first, torch, key=numbers)
    same_major = "" if failure.framework else ", in torch's major if the build uses torch"
    fix = f"Make `nvcc --version` show CUDA {first} or later{same_major}: {install_toolkit(failure, wanted)}."
    if numbers(torch)[0] < numbers(first)[0]:
        fix = (
            f"Move both torch, which is for CUDA {torch}, and the toolkit to {first} or later: "
            f"{install_toolkit(failure, first)}."
        )
    elif numbers(cuda) >= numbers(first):
        fix = (
            f"The log names CUDA {cuda}, so look for an older one with `which -a nvcc ptxas`. Point "
            "CUDA_HOME, CUDACXX and PATH at the newer toolkit, or install it if only nvidia-smi shows that "
            "version, and build again from clean."
        )
    # Code for a variant such as sm_120a uses instructions that no older arch has.
    if re.search(rf"_{arch}[af]\b", failure.line):
        return fix
    return (
        f"{fix} To keep this toolkit, delete compute_{arch} from the build's list of archs (its Makefile, "
        "CMake or TORCH_CUDA_ARCH_LIST), and end that with the newest that it knows, "
        f"{arch_before(f'sm_{arch}', cuda)} at most, and +PTX."
    )


def compiler_too_new(failure: Failure) -> Advice | None:
    message = "The nvcc that ran accepts gcc up to {}, and the host's is newer."
    if match := _NEWEST_GCC.search(failure.message):
        gcc = match[1]
    elif match := _GCC_LIMIT.search(failure.message):
        # Both `<12` and `<=12.0.0` leave out every released gcc 12.
        is_excluded = not match[1] or match[3]
        gcc = str(int(match[2]) - 1) if is_excluded else str(int(match[2]))
    elif error := next((error for error in _HEADERS_TOO_NEW if error in failure.line), None):
        gcc = str(_HEADERS_TOO_NEW[error])
        message = "This nvcc cannot read the system's headers. Most often they are those of a gcc after {}."
        own = failure.setup.system.get("gcc")
        if own and int(own) <= int(gcc):
            # The usual limit is not this toolkit's, since a gcc within it has failed.
            return Advice(
                f"Use a newer CUDA toolkit, or a gcc older than {own}, named in CC, CXX and nvcc's -ccbin. "
                "The toolkit's host_config.h says which it accepts.",
                f"This nvcc cannot read the headers that gcc {own} uses.",
            )
    else:
        return None
    install = _install_gcc(gcc, failure)
    newer = "a newer CUDA toolkit; `nvcc --version` shows whether an old one comes first on PATH"
    # An old gcc is hard to get, but a torch that is installed needs the toolkit that it has.
    if numbers(gcc)[0] < _OLDEST_GCC_AT_HAND and not failure.installed(TORCH):
        fix = f"Use {newer}. Or build with gcc {gcc}, where your system still has it: {install}."
    else:
        fix = f"Build with gcc {gcc}: {install}. Or use {newer}."
    if "CMake" in failure.surroundings:
        fix += " Then delete the build folder, since CMake remembers its compilers."
    return Advice(fix, message.format(gcc))


def _install_gcc(gcc: str, failure: Failure) -> str:
    if failure.setup.conda and numbers(gcc)[0] >= _OLDEST_GCC_ON_CONDA:
        return f"`conda install -c conda-forge gcc={gcc} gxx={gcc}`"
    if _WITHOUT_APT.search(failure.surroundings):
        return (
            "take it from your distribution or from conda-forge (gcc and gxx), and name it in CC, CXX and "
            "CUDAHOSTCXX, or with nvcc's -ccbin"
        )
    return (
        f"`apt install gcc-{gcc} g++-{gcc}` and `export CC=gcc-{gcc} CXX=g++-{gcc} "
        f"CUDAHOSTCXX=g++-{gcc}`; a Makefile must give nvcc `-ccbin g++-{gcc}`"
    )
