"""Which CUDA and cuDNN a machine has or can run, and how to put a library where the loader looks."""

import re

from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.setup import AMPERE
from gpumatrix.model.families import TORCH
from gpumatrix.verdicts.drivers import first_toolkit, runtime_floor, toolkit_dropped
from gpumatrix.verdicts.versions import numbers, within

NEWEST_MAJOR = 13
# Most builds are for this major, so it is assumed where the log shows none.
USUAL_CUDA = "12"
MAJORS_WITH_WHEELS = ("11", "12", "13")

_CUDA_OF_CONDA = re.compile(r"(?:pytorch-cuda|cudatoolkit)(?:==?| +)(\d\d?\.\d)")
# These load CUDA's libraries for themselves. Most other compiled packages are extensions of torch.
_NO_EXTENSIONS = (
    TORCH,
    "tensorflow",
    "mxnet",
    "caffe",
    "theano",
    "pycuda",
    "opencv-python",
    "faiss-gpu",
    "bitsandbytes",
    "xgboost",
    "cudf",
    "cuml",
    "ctranslate2",
    "onnxruntime-gpu",
)
# Turing and older run the PTX of an earlier CUDA well enough, and later GPUs do not.
_FIRST_TO_NEED_ITS_OWN_CUDA = AMPERE
_DRIVERS_CUDA = re.compile(r"found version (\d\d?)0(\d)0\)")
TORCH_WITH_CUDNN_9 = ">=2.4"
# Later releases of cuDNN 9 have no code for such a GPU.
CUDNN_9_BEFORE_TURING = ">=9,<9.11"


def gpu_rules_out(cuda: str, failure: Failure) -> str | None:
    """Why this major of CUDA cannot work on the logged GPU, if it cannot."""
    gpu, major = failure.setup.gpu or "", numbers(cuda)[0]
    if toolkit_dropped(cuda, gpu):
        return f"CUDA {major} has dropped {gpu}"
    first = first_toolkit(gpu)
    if first and (failure.capability or 0) >= _FIRST_TO_NEED_ITS_OWN_CUDA and major < numbers(first)[0]:
        return f"CUDA {major} is older than {gpu}, which needs {first} or later"
    return None


def machine_rules_out(cuda: str, failure: Failure) -> str | None:
    """The same for the GPU and the driver."""
    driver, floor = failure.setup.driver, runtime_floor(cuda)
    if reason := gpu_rules_out(cuda, failure):
        return reason
    if driver and floor and numbers(driver)[0] < numbers(floor)[0]:
        return f"driver {driver} is too old for CUDA {numbers(cuda)[0]}"
    return None


def machines_cuda(failure: Failure) -> str:
    """The toolkit that the log shows in the environment or on the system, such as 11.8, or ""."""
    in_conda = _CUDA_OF_CONDA.search(failure.surroundings)
    return in_conda[1] if in_conda else failure.setup.system.get("cuda", "")


def drivers_cuda(failure: Failure) -> str | None:
    """The newest CUDA that the driver knows, where torch's complaint gives it."""
    found = _DRIVERS_CUDA.search(failure.surroundings)
    return f"{found[1]}.{found[2]}" if found else None


def likely_major(failure: Failure) -> str:
    """The major of torch's CUDA or else the machine's, or ""."""
    return (failure.torch_cuda or machines_cuda(failure)).partition(".")[0]


def cudnn_of_torch(failure: Failure) -> int | None:
    torch = failure.setup.packages.get(TORCH)
    if not torch or numbers(failure.torch_cuda or "") < (11,):
        return None
    return 9 if within(torch, TORCH_WITH_CUDNN_9) else 8


def may_extend_torch(package: str | None, failure: Failure) -> bool:
    return not (package in _NO_EXTENSIONS or failure.framework or failure.outside_python)


def library_path(failure: Failure) -> str:
    return "PATH" if failure.on_windows else "LD_LIBRARY_PATH"


def site_folder(failure: Failure) -> str:
    """Where the log does not give the folder, `fill_in` explains the word that stands for it."""
    return failure.setup.site_packages or "SITE_PACKAGES"


def export_first(folder: str) -> str:
    """The command that puts a folder first on Linux's library path."""
    return f'`export LD_LIBRARY_PATH="{folder}:$LD_LIBRARY_PATH"`'


def search_for(file: str) -> str:
    return f"`where /r C:\\ {file}`" if file.endswith(".dll") else f"`find / -name {file} 2>/dev/null`"


def only_off_the_path(file: str, logged: str, install: str, failure: Failure) -> str:
    """The fix where the log shows what holds the file, such as "CUDA 10.1"."""
    return (
        f"The log shows {logged}, so most likely the file is only not on {library_path(failure)}: add the "
        f"folder in which {search_for(file)} finds it. An IDE, a service or sudo may not inherit the "
        f"setting. If it is absent, {install}."
    )


def find_or_install(file: str, cudas: tuple[str, ...], install: str, failure: Failure) -> str:
    """`cudas` are the toolkits that hold the file, as 10.1 or 12, and `install` completes "if not, ..."."""
    path = library_path(failure)
    cuda = machines_cuda(failure)
    if not (cuda and cudas):
        return (
            f"If {search_for(file)} finds it, put that folder on {path}. If not, {install}, and put its "
            "libraries' folder there."
        )
    if cuda in cudas or cuda.partition(".")[0] in cudas:
        return only_off_the_path(file, f"CUDA {cuda}", install, failure)
    return (
        f"The log shows CUDA {cuda}, which does not have it. Beside that, {install}, and put its libraries' "
        f"folder on {path}."
    )
