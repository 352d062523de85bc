"""Whose kernel lacks code for the GPU, and how to get one that has it where it is not torch's."""

import re

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.projects import FORCE_BUILD
from gpumatrix.advice.explain.setup import HOPPER, TURING
from gpumatrix.advice.explain.signatures import load_lists
from gpumatrix.model.families import TORCH
from gpumatrix.verdicts.drivers import first_toolkit, toolkit_dropped, toolkit_knows

TRY_TORCH = '`python -c "import torch; print(torch.ones(1).cuda() + 1)"`'
REBUILD = (
    "delete its build/ folder, set TORCH_CUDA_ARCH_LIST to {arch} (also where its setup.py or make.sh names "
    "archs), and compile it again with pip's --no-build-isolation --no-cache-dir"
)

_IN_TORCHS_WORDS = re.compile(
    r"(?i:torch)|RuntimeError: (?:CUDA error: |nvrtc: )|cuda runtime error|AcceleratorError|THCudaCheck"
    r"|CUDA kernel errors might be|[Ee]rror in \w+_(?:cuda|gpu)\w*: |CUDA kernel failed :"
)
# People often paste torch's message without its exception. Others put words of their own around CUDA's.
_ONLY_CUDAS_WORDS = re.compile(
    r"""(?:^\W*|Error: |["'`]|\bg[eo]t(?:ting|s)? )(?:no kernel image|nvrtc: error)"""
    r"|(?-i:CUDA error): (?:no kernel|invalid device)",
    re.I,
)
_EXCEPTION_OF_A_PACKAGE = re.compile(r"\b[a-z]\w+\.[\w.]{0,60}(?:Error|Exception)\b")
# Where the name of the package is not in the line, or where only a part of the package has kernels.
_MARKS = {
    "bitsandbytes": re.compile(r"at line \d+ in file \S{0,200}csrc[/\\]+ops\.cu"),
    "deepspeed": re.compile(r"deepspeed[/\\]+ops[/\\]"),
    "torchvision": re.compile(r"torch\.ops\.torchvision\."),
}
# These are nearly always installed as wheels, and are slow to compile.
_PREBUILT = ("bitsandbytes", "sgl-kernel", "nunchaku", "spconv")
# These ignore TORCH_CUDA_ARCH_LIST, and take the capability without its dot.
_ARCH_VARIABLES = {"flash-attn": "FLASH_ATTN_CUDA_ARCHS", "tinycudann": "TCNN_CUDA_ARCHITECTURES"}
_CURES = {
    "xformers": "Run `pip uninstall -y xformers`, so that torch's own attention is used. Or {release}.",
    "vllm": (
        "Install a release of vllm that lists the GPU, together with the torch that it is built for; "
        "`gpumatrix check --gpu GPU vllm` names a pair. Or build it from source for {arch}."
    ),
    "dgl": (
        "Uninstall dgl, and install its build for torch's CUDA, which must be {cuda_for_gpu}, with the "
        "command that DGL's installation page gives. Or build it from source for {arch}."
    ),
    "deepspeed": (
        "Delete ~/.cache/torch_extensions, where it keeps the ops that it compiled, and run again with "
        "TORCH_CUDA_ARCH_LIST set to {arch}; list every kind of GPU that shares that folder. If its ops were "
        "prebuilt, reinstall deepspeed with that setting and --no-cache-dir."
    ),
    "torchvision": (
        "Uninstall torchvision, and install the build for torch's own CUDA from the index that torch came "
        f"from. If you compiled it, {REBUILD}."
    ),
}


def uses_torch(failure: Failure) -> bool | None:
    """Whether the program that failed computes with torch. None where the log leaves that open."""
    if failure.framework:
        return False
    # A server may wrap torch's message in an exception of its own.
    is_foreign = _EXCEPTION_OF_A_PACKAGE.search(failure.line) and "CUDA error: " not in failure.line
    if is_foreign and not _IN_TORCHS_WORDS.search(failure.line):
        return False
    if TORCH in failure.setup.packages or _IN_TORCHS_WORDS.search(failure.surroundings):
        return True
    return None if _ONLY_CUDAS_WORDS.search(failure.line) and not failure.outside_python else False


def extension_that_failed(failure: Failure) -> str | None:
    """The package with its own kernels in which the error arose."""
    path = failure.frames[-1].path.replace("\\", "/") if failure.frames else ""
    for name, mark in _MARKS.items():
        if mark.search(f"{failure.line}\n{path}\n{failure.source_line}"):
            return name
    # One package often calls another's kernel, so the call says more than the file that it is in.
    names = load_lists()["with_kernels"]
    found = [name for name in names if name in failure.line.lower()]
    found += [name for name in names if re.search(rf"\b{name}\w*\.\w+\(", failure.source_line)]
    found += [name for name in names if failure.packages[:1] == [name]]
    found += [name for name in names if re.search(rf"/{name}/(?:layers|ops|cuda)/", path)]  # in a clone
    return distribution_of(found[0]) if found else None


def cuda_for(gpu: str | None) -> str:
    """Words that complete "built with ..."."""
    if gpu and (first := first_toolkit(gpu)):
        return f"CUDA {first} or later"
    for cuda in ("11.0", "12.0", "13.0"):
        if gpu and toolkit_dropped(cuda, gpu):
            return f"a CUDA before {cuda[:2]}"
    return "a CUDA that knows the GPU"


def for_program(gpu: str | None, failure: Failure) -> str:
    """The fix for a program that has nothing to do with torch."""
    fix = (
        f"Take a release of the program that lists this GPU and is built with {cuda_for(gpu)}. Or compile it "
        "with such a CUDA: delete its build folder, and put {arch} in CMAKE_CUDA_ARCHITECTURES or nvcc's "
        "-gencode, without the dot (for an extension of torch, in TORCH_CUDA_ARCH_LIST with it)."
    )
    if gpu is None:
        return f"{fix} `nvidia-smi --query-gpu=compute_cap --format=csv` shows the number."
    cuda = failure.setup.system.get("cuda")
    if cuda and toolkit_knows(cuda, gpu) is False:
        return f"{fix} The log's CUDA {cuda} cannot compile for {gpu}."
    return fix


def for_extension(extension: str, gpu: str | None, torch_covers: bool | None, failure: Failure) -> Advice:
    capability = failure.capability
    newer = "newer " if capability and capability >= HOPPER else ""
    release = f"install a {newer}release that lists the GPU and suits your torch"
    if extension in _CURES:
        fix = _CURES[extension].replace("{release}", release)
    elif extension == "flash-attn" and capability and capability <= TURING:
        fix = 'FlashAttention 2 needs Ampere: uninstall it, or pass attn_implementation="sdpa".'
    elif extension in _PREBUILT:
        fix = f"For {extension}, {release}, or build it from source for {{arch}}."
    else:
        nvcc = f" That takes the nvcc of {cuda_for(gpu)}." if newer else ""
        fix = f"Rebuild {extension} from its source: {_rebuild(extension, capability)}.{nvcc} Or {release}."
    if not torch_covers and extension != "vllm":
        fix += f" If {TRY_TORCH} fails too, mend torch first; `gpumatrix check --gpu GPU` names a build."
    return Advice(fix, f"The kernel that has no code for {gpu or 'this GPU'} is probably {extension}'s.")


def _rebuild(extension: str, capability: int | None) -> str:
    if extension in _ARCH_VARIABLES:
        # flash-attn knows only the first GPU of each generation, whose code runs on the others.
        number = capability // 10 * 10 if capability and extension == "flash-attn" else capability
        setting = f"set {_ARCH_VARIABLES[extension]} to {number or '{arch} without its dot'}"
    elif extension in FORCE_BUILD:
        setting = "add a -gencode for {arch} to its setup.py"
    else:
        return REBUILD
    if extension in FORCE_BUILD:
        setting += f", set {FORCE_BUILD[extension]}=TRUE so that no wheel is downloaded"
    both = " (the same for mamba-ssm, if it is used)" if extension == "causal-conv1d" else ""
    return f"{setting}, and install it again with pip's --no-build-isolation --no-cache-dir{both}"
