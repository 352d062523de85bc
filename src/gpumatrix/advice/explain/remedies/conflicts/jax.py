"""JAX, whose three distributions must be of one release."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.toolkits import likely_major
from gpumatrix.model.target import LINUX, LINUX_ARM
from gpumatrix.verdicts.versions import numbers, public, within

# Before this release, the extra `cuda12` brought no CUDA build from the default index.
_FIRST_WITH_PLUGIN = "0.4.26"
# The index has deleted almost every jaxlib before this one.
_FIRST_ON_THE_INDEX = "0.4.18"
_FIRST_WITH_PIP_EXTRAS = (0, 4, 8)
_WHEEL_PAGE = "the jax_cuda_releases.html that JAX's installation guide links"
_UPPER_BOUND = re.compile(r"(?:<=?|==)([\d.]+\d)")
_BUILT_FOR_CUDA_11 = re.compile(r"Found CUDA version \d+, but JAX was built against version 11\d{3}\b")
_FIRST_WITH_SHARED_NUMBERS = (0, 3)
_VERSION = r"(\d+\.\d+\.\d+)"
_JAXLIB_TOO_NEW = re.compile(rf"jaxlib version {_VERSION}\S* is newer than .*jax version {_VERSION}")
_JAXLIB_TOO_OLD = re.compile(rf"jaxlib is version {_VERSION}.* requires version >= {_VERSION}")
_IN_JAXLIB = re.compile(r"(?:module|from|named) 'jaxlib[.']")


def install_jax(failure: Failure, releases: str = "") -> str:
    """Words that complete "run ...". Without `releases`, the installed jax is kept, since code pins it."""
    installed = public(failure.installed("jax"))
    if not releases and not installed:
        if _BUILT_FOR_CUDA_11.search(failure.message):
            return f"{_from_wheel_page('==VERSION', failure)}, with the version that `pip show jax` gives"
        return (
            '`pip install "jax[cuda12]==VERSION"` with the version that `pip show jax` gives (before '
            f"{_FIRST_WITH_PLUGIN}, jax[cuda12_pip] with -f and {_WHEEL_PAGE})"
        )
    is_for_gpu = not releases
    releases = releases or f"=={installed}"
    both = f'`pip install "jax{releases}" "jaxlib{releases}"`'
    if releases.startswith("=="):
        # Some releases of jax have no jaxlib of their own, and use the one before.
        both = f'`pip install "jax{releases}" -U "jaxlib<={releases[2:]}"`'
    bound = _UPPER_BOUND.search(releases)
    last = numbers(bound[1]) if bound else None
    if last and last <= numbers(_FIRST_ON_THE_INDEX):
        both += " with -f and JAX's wheel page, since the default index lacks most jaxlibs that old"
    if failure.setup.platform not in (None, LINUX, LINUX_ARM):
        return both
    if last and not (within(_FIRST_WITH_PLUGIN, releases) or last > numbers(_FIRST_WITH_PLUGIN)):
        for_gpu = _from_wheel_page(releases, failure, has_pip_extras=last >= _FIRST_WITH_PIP_EXTRAS)
        return for_gpu if is_for_gpu else f"{for_gpu}, or without a GPU {both}"
    extra = "cuda13" if "jax-cuda13-pjrt" in failure.setup.packages else "cuda12"
    return f'`pip install "jax[{extra}]{releases}"`'


def _from_wheel_page(releases: str, failure: Failure, has_pip_extras: bool = True) -> str:
    """Before the plugin, a jaxlib for CUDA was only on JAX's own page of wheels."""
    requirements = f'"jax[cuda]{releases}"'
    if has_pip_extras:
        is_11 = _BUILT_FOR_CUDA_11.search(failure.message) or likely_major(failure) == "11"
        cuda = "11" if is_11 else "12"
        # These extras set no upper bound, and would bring a cuDNN 9 that their jaxlib cannot load.
        requirements = f'"jax[cuda{cuda}_pip]{releases}" "nvidia-cudnn-cu{cuda}<9"'
    return f"`pip install {requirements} -f PAGE` (PAGE is {_WHEEL_PAGE})"


def jax_parts_differ(failure: Failure) -> Advice | None:
    message = "jax and jaxlib are from different releases."
    if too_new := _JAXLIB_TOO_NEW.search(failure.message):
        jaxlib, jax = too_new.groups()
        return Advice(
            f"If your code needs jax {jax}, bring jaxlib to it: {install_jax(failure, f'=={jax}')}. "
            f"Otherwise raise jax: `pip install jax=={jaxlib}`.",
            message,
        )
    if too_old := _JAXLIB_TOO_OLD.search(failure.message):
        # jax asks for a jaxlib of its own release or just before, so this moves jax the least.
        release = public(failure.setup.packages.get("jax", too_old[2]))
        fix = f"Install the two as a pair: {install_jax(failure, f'=={release}')}."
        if numbers(too_old[1]) >= _FIRST_WITH_SHARED_NUMBERS:
            # The jaxlib may be a CUDA build that was pinned on purpose, while another package raised jax.
            fix = (
                f"To keep this jaxlib, run `pip install jax=={too_old[1]}`. If the code needs the later jax, "
                f"run {install_jax(failure, f'=={release}')}."
            )
        else:
            fix += f" To keep jaxlib {too_old[1]}, install the jax that came out with it, a 0.2 or older."
        return Advice(fix, message)
    if not _IN_JAXLIB.search(failure.line):
        return None
    if "jax_plugins" in failure.surroundings:
        return Advice(
            f"Bring the plugin and its pjrt package to jax's release: run {install_jax(failure)}.",
            "JAX's CUDA plugin is from another release than jaxlib.",
        )
    jax, jaxlib = (public(failure.installed(name)) for name in ("jax", "jaxlib"))
    if jax and jax == jaxlib:
        return Advice(
            "Upgrade the code that uses this name, or install jax and jaxlib as they were when it came out.",
            f"jax and jaxlib are both {jax}, and this code was written for another release.",
        )
    fix = f"Compare the versions in `pip show jax jaxlib`. If they differ, run {install_jax(failure)}."
    if failure.package not in (None, "jax", "jaxlib"):
        fix += f" If they agree, install both as they were when {failure.package} came out, or upgrade that."
    elif failure.package is None:
        fix += " If they agree, upgrade the code that uses this name, or install an older pair."
    return Advice(fix, "The installed jaxlib is not the release that this code was written for.")
