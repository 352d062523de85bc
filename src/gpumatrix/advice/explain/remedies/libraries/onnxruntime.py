"""ONNX Runtime's CUDA provider, which needs a whole set of libraries and names at most the first."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.stacks import install_torch
from gpumatrix.advice.explain.remedies.toolkits import (
    CUDNN_9_BEFORE_TURING,
    MAJORS_WITH_WHEELS,
    TORCH_WITH_CUDNN_9,
    cudnn_of_torch,
    library_path,
    machine_rules_out,
    machines_cuda,
)
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.drivers import toolkit_dropped
from gpumatrix.verdicts.versions import numbers, public, within

_CUDA_PROVIDER = re.compile(r"CUDAExecutionProvider|onnxruntime_providers_cuda|CUDA_PATH is set")
# PyPI's releases of onnxruntime-gpu, by the majors of CUDA and cuDNN that they need.
_RELEASES_FOR = {(11, 8): "<1.19", (12, 9): ">=1.19,<1.27", (13, 9): ">=1.27"}
_REQUIRES = re.compile(r"Require cuDNN \S+ and CUDA (1\d)")
# From 1.21, extras bring the libraries and preload_dlls finds them.
_WITH_EXTRAS = {"12": ">=1.21,<1.27", "13": ">=1.27"}
_FIRST_PYTHON_WITH_EXTRAS = (3, 10)
_FIRST_PYTHON_WITH_CUDA_12 = (3, 8)


def provider_lacks_cuda(cuda: str, failure: Failure) -> str:
    """The fix where the provider is built for this major of CUDA, and does not find it."""
    if beside_torch := _beside_torch(failure):
        return beside_torch
    has = machines_cuda(failure).partition(".")[0]
    # The machine's own CUDA comes first. Most of the others can run CUDA 12, whose wheels bring everything.
    majors = []
    for major in dict.fromkeys([has, "12", cuda, has or "11"]):
        if major in MAJORS_WITH_WHEELS and not machine_rules_out(major, failure):
            majors.append(major)
    if numbers(failure.setup.python or "3.99") < _FIRST_PYTHON_WITH_CUDA_12 or not majors:
        majors = ["11"]
    return " ".join(_for_cuda(major, major == cuda, failure) for major in majors[:2])


def install_gpu_build(failure: Failure) -> str:
    """Sentences that install onnxruntime-gpu with the libraries that it needs, where none is there yet."""
    return provider_lacks_cuda("", failure)


def _for_cuda(major: str, is_built_for_it: bool, failure: Failure) -> str:
    path = library_path(failure)
    if major == "11" and is_built_for_it:
        return f"To keep this release, put CUDA 11 and cuDNN 8 on {path}, after installing what is absent."
    if major == "11":
        return f'For CUDA 11, run `pip install "onnxruntime-gpu<1.19" "numpy<2"`, with cuDNN 8 on {path}.'
    if major == "12" and numbers(failure.setup.python or "3.99") < _FIRST_PYTHON_WITH_EXTRAS:
        upgrade = "" if is_built_for_it else 'run `pip install -U "onnxruntime-gpu>=1.19"`, and '
        return f"For CUDA 12, {upgrade}put it and cuDNN 9 on {path}, or import a torch from 2.4 for it first."
    requirements = f'"onnxruntime-gpu[cuda,cudnn]{_WITH_EXTRAS[major]}"'
    if major == "12" and toolkit_dropped("13.0", failure.setup.gpu or ""):
        requirements += f' "nvidia-cudnn-cu12{CUDNN_9_BEFORE_TURING}"'
    return (
        f"For CUDA {major}, run `pip install {requirements}`, which brings every library, and call "
        "onnxruntime.preload_dlls() before the first session."
    )


def provider_not_loaded(failure: Failure) -> Advice | None:
    """ONNX Runtime does not say which library it lacks, but its release or torch's build shows the set."""
    if not _CUDA_PROVIDER.search(failure.message):
        return None
    cuda = _cuda_of_provider(failure)
    fix = provider_lacks_cuda(cuda, failure) if cuda else _beside_torch(failure)
    return Advice(fix, cause=Cause.LIBRARY_MISSING) if fix else None


def _cuda_of_provider(failure: Failure) -> str | None:
    if required := _REQUIRES.search(failure.surroundings):
        return required[1]
    for (cuda, _), releases in _RELEASES_FOR.items():
        if within(failure.installed("onnxruntime-gpu"), releases):
            return str(cuda)
    return None


def _beside_torch(failure: Failure) -> str | None:
    cudnn = cudnn_of_torch(failure)
    if cudnn is None:
        return None
    torch, cuda = failure.setup.packages[TORCH], numbers(failure.torch_cuda or "")[0]
    if releases := _RELEASES_FOR.get((cuda, cudnn)):
        return (
            f'Beside torch {torch}, run `pip install "onnxruntime-gpu{releases}"`, and import torch before '
            f"onnxruntime, which then uses torch's CUDA {cuda} and cuDNN {cudnn}."
        )
    return (
        f"torch {torch} brings CUDA {cuda} and cuDNN {cudnn}, and onnxruntime-gpu 1.19 to 1.26 need CUDA "
        f"12 and cuDNN 9. Install a torch from 2.4 for CUDA 12, {_torch_for_cuda_12(failure)}, and "
        '`pip install "onnxruntime-gpu>=1.19,<1.27"`. Import torch before onnxruntime. To keep '
        "this torch, install the CUDA and cuDNN of your onnxruntime-gpu from NVIDIA instead."
    )


def _torch_for_cuda_12(failure: Failure) -> str:
    """The search keeps the installed build's CUDA where it can, so it is told of one for CUDA 12."""
    if numbers(failure.torch_cuda or "") < (12,):
        failure = failure.with_only_torch(f"{public(failure.installed(TORCH))}+cu124")
    return install_torch(failure, TORCH_WITH_CUDNN_9)
