"""torchvision and torchaudio, each release of which belongs to one build of torch."""

import re

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.projects import PYG_EXTENSIONS
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS, command_for, install_torch, made_for
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.families import TORCH
from gpumatrix.model.stack import CPU
from gpumatrix.verdicts.torch_builds import backend_of
from gpumatrix.verdicts.versions import local_label, minor_release, public, within

_OUT_OF_STEP = re.compile(
    r"libcudart\.so|libtorch_(?:hip|cuda_cu|cuda_cpp)\.so|module 'torch[\w.]*' has no attribute"
    r"|cannot import name '\w+' from 'torch['.]|No module named 'torch\."
)
_NAMED = re.compile(r"torch ?(?:vision|audio)|(?<=PyTorch and )\w+(?= were compiled)", re.IGNORECASE)
_PINS_TORCH = re.compile(r"\b(torchvision|torchaudio) (\S+) (?:requires|has requirement) torch==")
_EARLY_TORCH = re.compile(r"\btorch[ =]+[01]\.\d")
_VERSION_FOR = {
    "torchvision": "torch 2.N goes with torchvision 0.(N+15), as 2.5.1 with 0.20.1, and 1.N with 0.(N+1)",
    "torchaudio": "torchaudio has torch's version from 2.1 to 2.11, 2.0.1 goes with 2.0.2, and 1.N with 0.N",
}
# The catalog begins with torch 1.7.
_EARLY_TORCHVISION = {
    "1.0": "0.2.2.post3",
    "1.1": "0.3.0",
    "1.2": "0.4.0",
    "1.3.0": "0.4.1",
    "1.3.1": "0.4.2",
    "1.4": "0.5.0",
    "1.5.0": "0.6.0",
    "1.5.1": "0.6.1",
    "1.6": "0.7.0",
}


def pair_with_torch(failure: Failure, package: str = "") -> str:
    """Sentences that bring a companion into step. They keep torch, on which much else may be built."""
    if not package:
        named = _NAMED.search(failure.message)
        package = distribution_of(named[0].lower().replace(" ", "")) if named else "torchvision"
    torch = public(failure.installed(TORCH))
    if package in PYG_EXTENSIONS:
        return _from_pyg(torch, failure)
    if failure.torch_is_unreleased:
        return (
            f"torch {torch} is a nightly or a vendor's build, which no released {package} is made for. Take "
            f"{package} from where torch came from, or build it from source with --no-build-isolation."
        )
    if failure.setup.jetson:
        return (
            f"On a Jetson, the index's {package} does not fit NVIDIA's torch. Uninstall it, and take it from "
            "where torch came from, or build its release for your torch from source with "
            "--no-build-isolation."
        )
    if package not in COMPANIONS:
        is_known = torch and load_catalog().versions(package)
        command = command_for(failure, f"=={torch}", beside=package) if is_known else None
        if pin := re.search(rf"{re.escape(package)}==[\w.]+", command or ""):
            return f"Install the {package} that was made for torch {torch}: `pip install {pin[0]}`."
        cuda = f" and CUDA {failure.torch_cuda}" if failure.torch_cuda else ""
        return f"Install the {package} that its README names for your torch{cuda}; see `pip show torch`."
    if torch and (fix := _for_known_torch(package, torch, failure)):
        return fix
    if failure.torch_cuda:
        return (
            f"Install the {package} for your torch's CUDA: `uv pip install --reinstall --no-deps "
            f"--torch-backend {backend_of(failure.torch_cuda)} {package}==VERSION`. `pip show torch` gives "
            f"your torch, and {_VERSION_FOR[package]}."
        )
    fix = (
        f"Install the {package} that belongs to your torch: `pip install --force-reinstall --no-deps "
        f"{package}==VERSION`, from the index that torch came from. `pip show torch` gives yours; "
        f"{_VERSION_FOR[package]}."
    )
    is_old = within(failure.setup.python or "", "<3.10") or _EARLY_TORCH.search(failure.message)
    if torch or failure.setup.conda or is_old:
        return f"{fix} If the releases fit already, uninstall both and install them from one source."
    return f"{fix} Or, if nothing needs the torch that you have, replace all three: {install_torch(failure)}."


def _from_pyg(torch: str, failure: Failure) -> str:
    """PyG keeps a page of wheels for each torch and CUDA, and the index has only the source."""
    if failure.torch_is_unreleased:
        return (
            "PyG has no wheels for a nightly or a vendor's torch. Uninstall its extensions, and compile "
            "them with `pip install --no-cache-dir --no-build-isolation`, without -f."
        )
    label = local_label(failure.installed(TORCH))
    label = label or (backend_of(failure.torch_cuda) if failure.torch_cuda else "cuXYZ")
    page = f"torch-{minor_release(torch) + '.0' if torch else 'VERSION'}+{label}.html"
    return (
        f"Run `pip uninstall -y {' '.join(PYG_EXTENSIONS)}`, and install those that you had with "
        f"--no-cache-dir and -f for PyG's wheel page for your torch and CUDA, {page}, whose address is in "
        "PyG's installation guide. If you took them from that page already, print torch.__version__ in the "
        "program's Python, since it may be another torch. Failing that, compile them with --no-cache-dir "
        "--no-build-isolation."
    )


def _release_for(package: str, torch: str) -> str:
    early = _EARLY_TORCHVISION if package == "torchvision" else {}
    return made_for(package, torch) or early.get(torch) or early.get(minor_release(torch), "")


def _for_known_torch(package: str, torch: str, failure: Failure) -> str | None:
    packages = failure.setup.packages
    label, installed = local_label(packages[TORCH]), packages.get(package, "")
    release = _release_for(package, torch)
    command = command_for(failure, f"=={torch}") if label != CPU else None
    if release and public(installed) == release and local_label(installed) == label:
        # An installer would take the installed releases and change nothing.
        again = command or f"`pip install torch=={torch} {package}=={release}` with the index for your CUDA"
        return (
            f"torch {torch} and {package} {release} belong together, so their builds differ or a second copy "
            f"is loaded. Uninstall both until pip and conda find none, run {again}, and restart Python."
        )
    if command:
        return f"Install the {package} that belongs to your torch: {command}."
    if not release:
        return None
    build = f"{release}+{label}`, with PyTorch's {label} index as --index-url" if label else f"{release}`"
    return (
        f"Install the {package} that belongs to your torch: "
        f"`pip install --force-reinstall --no-deps {package}=={build}."
    )


def companion_out_of_step(failure: Failure) -> Advice | None:
    """Moving a library, or torch alone, would leave the two as unlike as before."""
    if pin := _PINS_TORCH.search(failure.line):
        return Advice(
            pair_with_torch(failure, pin[1]), f"{pin[1]} {pin[2]} belongs to another torch than yours."
        )
    package = failure.package
    if package not in COMPANIONS or not _OUT_OF_STEP.search(failure.line):
        return None
    return Advice(
        pair_with_torch(failure, package),
        f"{package} was built for another release or another CUDA than the installed torch.",
    )
