"""The CUDA and cuDNN of the logged TensorFlow, whose messages seldom say which library is wrong."""

import re
from typing import NamedTuple

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.toolkits import gpu_rules_out, library_path
from gpumatrix.verdicts.versions import minor_release, numbers, within

_LIBRARIES_FAIL = re.compile(
    r"Cannot dlopen some GPU libraries|DNN library (?:initialization failed|is not found)"
)


class Build(NamedTuple):
    first: str
    last: str
    cuda: str
    cudnn: str

    @property
    def releases(self) -> str:
        return self.first if self.first == self.last else f"{self.first} to {self.last}"


# The releases that need a CUDA of the system. Source: https://www.tensorflow.org/install/source
_BUILDS = (
    Build("1.0", "1.2", "8.0", "5.1"),
    Build("1.3", "1.4", "8.0", "6"),
    Build("1.5", "1.12", "9.0", "7"),
    Build("1.13", "2.0", "10.0", "7"),
    Build("2.1", "2.3", "10.1", "7.6"),
    Build("2.4", "2.4", "11.0", "8.0"),
    Build("2.5", "2.11", "11.2", "8.1"),
    Build("2.12", "2.14", "11.8", "8"),
)
# The extra of 2.14 pins a TensorRT that has no wheel for Python 3.11.
_WITH_EXTRA = ">=2.15"


def builds_for_cuda(cuda: str) -> list[Build]:
    return [build for build in _BUILDS if build.cuda == cuda]


def libraries_of_release(failure: Failure) -> Advice | None:
    version = failure.installed("tensorflow")
    if failure.framework == "jax" or not (version and _LIBRARIES_FAIL.search(failure.line)):
        return None
    if within(version, _WITH_EXTRA) and not failure.on_windows:
        return Advice(
            f'Run `pip install -U "tensorflow[and-cuda]=={minor_release(version)}.*"`, which brings the '
            "CUDA and cuDNN of this release, and put them first: "
            '`export LD_LIBRARY_PATH="$(printf %s: {site}/nvidia/*/lib)$LD_LIBRARY_PATH"`.'
        )
    for first, last, cuda, cudnn in _BUILDS:
        if not numbers(first) <= numbers(version)[:2] <= numbers(last) or numbers(cuda) < (10,):
            continue
        if reason := gpu_rules_out(cuda, failure):
            return Advice(f"Upgrade TensorFlow: {version} is built for CUDA {cuda}, and {reason}.")
        path = (
            "" if failure.on_windows else " and `export LD_LIBRARY_PATH=$CONDA_PREFIX/lib:$LD_LIBRARY_PATH`"
        )
        return Advice(
            f"TensorFlow {version} needs CUDA {cuda} and cuDNN {cudnn}. Run `conda install -c conda-forge "
            f"cudatoolkit={cuda} cudnn={cudnn}`{path}, or install those from NVIDIA and put their folders on "
            f"{library_path(failure)}."
        )
    return None
