"""Which packages a pip command may name, and the words for moving one to another release."""

from functools import cache

from gpumatrix.advice.explain.distributions import distribution_of, package_names, renamed_distributions
from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS
from gpumatrix.advice.explain.signatures import load_lists
from gpumatrix.files import read_data
from gpumatrix.model.families import TORCH

# The index lacks these, or has an unrelated package or a stranger's copy under the name.
FROM_THEIR_REPOSITORY = {
    "apex": "NVIDIA/apex",
    "detectron2": "facebookresearch/detectron2",
    "pytorch3d": "facebookresearch/pytorch3d",
    "tinycudann": "NVlabs/tiny-cuda-nn",
    "nvdiffrast": "NVlabs/nvdiffrast",
    "clip": "openai/CLIP",
}
PYG_EXTENSIONS = ("torch-scatter", "torch-sparse", "torch-cluster", "torch-spline-conv", "pyg-lib")
# A plain `pip install` of these compiles against torch, replaces it, or takes a build without CUDA.
BUILT_FOR_TORCH = (
    *PYG_EXTENSIONS,
    *("torchtext", "transformer-engine", "mamba-ssm", "causal-conv1d", "spconv", "torch-tensorrt", "dgl"),
    *("mmcv", "flash-attn"),
)
# The module does not show which of several distributions is installed, or it must move with another.
_NOT_UPGRADED_ALONE = (
    *("cupy-cuda12x", "paddlepaddle-gpu", "faiss-cpu", "mxnet", "onnxruntime"),
    *("jaxlib", "keras", "tensorflow-text", "xformers"),
)
# Each major release of these needs another mmcv, and rewrites the application's configuration.
_OPENMMLAB = ("mmcv", "mmdet", "mmdet3d", "mmsegmentation", "mmpose")
# These are modules too, but "CUDA 12 or higher" does not ask for a package called cuda.
_NO_DISTRIBUTIONS = {"cuda", "cutlass", "typing", "collections", "pkgutil", "inspect", "distutils"}
# These download a prebuilt wheel while they install, unless the variable is set.
FORCE_BUILD = {
    "flash-attn": "FLASH_ATTENTION_FORCE_BUILD",
    "mamba-ssm": "MAMBA_FORCE_BUILD",
    "causal-conv1d": "CAUSAL_CONV1D_FORCE_BUILD",
}
# Much else is built on these, so a fix moves other packages first.
FRAMEWORKS = (TORCH, *COMPANIONS, "numpy", "jax", "jaxlib", "tensorflow", "keras")


@cache
def _on_the_index() -> set[str]:
    lists = load_lists()
    same_name = read_data("signatures/distributions.toml")["same_name"]
    names = set(map(distribution_of, (*lists["stack"], *lists["companions"], *same_name)))
    names.update(package_names(), renamed_distributions().values(), BUILT_FOR_TORCH)
    return names - _NO_DISTRIBUTIONS - set(FROM_THEIR_REPOSITORY)


def is_on_the_index(package: str) -> bool:
    """Whether pip is known to find this project under this name. Anybody may have taken any other name."""
    return package in _on_the_index()


def upgrade(package: str) -> str:
    """A step that upgrades the package, with a command only where one is known to be safe."""
    if package in (TORCH, *COMPANIONS):
        # Upgraded alone, one leaves the others behind, and on Windows loses CUDA.
        return f"upgrade {package} with {{torch:>=2.7}}"
    if package in FROM_THEIR_REPOSITORY:
        return f"install a later {package} from its repository, {FROM_THEIR_REPOSITORY[package]} on GitHub"
    if package in _OPENMMLAB:
        return f"take a later {package} of the same major release, if there is one"
    if package in BUILT_FOR_TORCH:
        return f"take a later {package} that is built for your torch"
    if is_on_the_index(package) and package not in _NOT_UPGRADED_ALONE:
        return f"upgrade {package} with `pip install -U {package}`"
    return f"take a later release of {package}, if there is one"


def go_back(package: str, command: str, failure: Failure) -> str:
    """A range gives its newest release, where code that is years older fails on the next name."""
    step = f"If the application pins an older {package}, install that one. Otherwise run {command}"
    if package == "transformers" and "transformers_modules" in failure.surroundings:
        step += " (if the model then fails elsewhere, take the `transformers_version` in its config.json)"
    return step
