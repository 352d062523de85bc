"""A missing library of a CUDA or cuDNN that is older than NVIDIA's wheels."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.libraries.tensorflow import builds_for_cuda
from gpumatrix.advice.explain.remedies.toolkits import (
    find_or_install,
    gpu_rules_out,
    machines_cuda,
    may_extend_torch,
)
from gpumatrix.advice.explain.text import dotted
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.versions import numbers

_OLD_CUDNN = re.compile(r"libcudnn\.so\.([4-7])(?:\.\d+)*|cudnn64_([4-7])\.dll")
_TOOLKIT_LIBRARY = r"(?:cudart|cublas|cusparse|cusolver|cufft|curand|nvrtc|npp[a-z]*)"
_OLD_CUDA = re.compile(
    rf"lib{_TOOLKIT_LIBRARY}\.so\.(\d+)\.(\d)|{_TOOLKIT_LIBRARY}64_([6-9]|10)(\d)(?:_0)?\.dll"
)
# CUDA 10.1 and 10.2 give these libraries the same name.
_OF_CUDA_10 = re.compile(r"(?:lib)?(?:cublas|cublasLt|cusparse|npp[a-z]*|nvjpeg)(?:\.so\.10|64_10\.dll)")
_FROM_TENSORFLOW = re.compile(r"[Tt]ensor[Ff]low|; dlerror: ")
_FIRST_ON_CONDA_FORGE = (9, 2)


def from_old_toolkit(file: str, asker: str | None, failure: Failure) -> Advice | None:
    if asker is None and _FROM_TENSORFLOW.search(failure.surroundings) and TORCH not in failure.surroundings:
        asker = "tensorflow"
    cudas: tuple[str, ...] = ()
    if cudnn := _OLD_CUDNN.fullmatch(file):
        part = f"cuDNN {cudnn[1] or cudnn[2]}"
    elif _OF_CUDA_10.fullmatch(file):
        cudas, part = ("10.1",) if asker == "tensorflow" else ("10.2", "10.1"), "CUDA 10.1 or 10.2"
    elif found := _OLD_CUDA.fullmatch(file):
        cudas = (dotted(found),)
        part = f"CUDA {cudas[0]}"
    else:
        return None
    package = asker or "the program"
    message = (
        f"{asker or 'The program'} needs {file}, which belongs to {part}, and the loader does not find it."
    )
    # cuDNN 7 ended with CUDA 10.
    if reason := gpu_rules_out(cudas[0] if cudas else "10", failure):
        fix = f"Upgrade {package}, or rebuild it with a later CUDA. The old library would not help: {reason}."
    elif cudas:
        fix = _for_toolkit(file, cudas, asker, failure)
    else:
        conda = " or with `conda install -c conda-forge cudnn=7`" if part.endswith("7") else ""
        install = f"install {part} for your CUDA (the toolkit has no cuDNN) from NVIDIA's archive{conda}"
        fix = f"{find_or_install(file, (), install, failure)} Or take a build of {package} for your cuDNN."
    return Advice(fix, message, Cause.LIBRARY_MISSING)


def _for_toolkit(file: str, cudas: tuple[str, ...], asker: str | None, failure: Failure) -> str:
    supply = find_or_install(file, cudas, _install_toolkit(cudas[0], asker), failure)
    cuda = machines_cuda(failure)
    if asker == "tensorflow":
        if cuda not in cudas and (builds := builds_for_cuda(cuda)):
            return f"{supply} Or take TensorFlow {builds[-1].releases}, which is built for CUDA {cuda}."
        if cuda:
            return supply
        without_gpu = "ignore this warning" if "dlerror" in failure.line else "take the CPU build"
        return (
            f"{supply} Or take a TensorFlow for the CUDA that you have. Without an NVIDIA GPU, {without_gpu}."
        )
    package = asker or "the package that failed"
    is_extension = may_extend_torch(asker, failure)
    rebuild = f"install the build of {package} for that CUDA, or delete its build folder and compile it again"
    if is_extension and failure.torch_cuda and failure.torch_cuda not in cudas:
        return f"An extension must share torch's CUDA, which is {failure.torch_cuda}: {rebuild}."
    if is_extension and (asker or TORCH in failure.surroundings) and not failure.torch_cuda:
        check = '`python -c "import torch; print(torch.version.cuda)"`'
        return f"If it extends torch and {check} shows another CUDA, {rebuild}. Otherwise supply it. {supply}"
    if cuda in cudas:
        return supply
    yours = f"CUDA {cuda}" if cuda else "the CUDA that you have"
    return f"{supply} Or install or compile a build of {asker or 'the program'} for {yours}."


def _install_toolkit(cuda: str, asker: str | None) -> str:
    words, packages = f"install NVIDIA's CUDA {cuda}", f"cudatoolkit={cuda}"
    if asker == "tensorflow" and (builds := builds_for_cuda(cuda)):
        words += f" with cuDNN {' or '.join(build.cudnn for build in builds)}"
        packages += f" cudnn={builds[-1].cudnn}"
    if numbers(cuda) < _FIRST_ON_CONDA_FORGE:
        return words
    return f"{words} or run `conda install -c conda-forge {packages}`"
