"""JAX, whose three distributions must be of one release."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.model.target import LINUX, LINUX_ARM
from gpumatrix.verdicts.versions import numbers, public, within

# Before this release, the extra `cuda12` brought no CUDA build from the default index.
_FIRST_WITH_PLUGIN = "0.4.26"
# The index has deleted almost every jaxlib before this one.
_FIRST_ON_THE_INDEX = "0.4.18"
_FIRST_WITH_SHARED_NUMBERS = (0, 3)
_VERSION = r"(\d+\.\d+\.\d+)"
_JAXLIB_TOO_NEW = re.compile(rf"jaxlib version {_VERSION}\S* is newer than .*jax version {_VERSION}")
_JAXLIB_TOO_OLD = re.compile(rf"jaxlib is version {_VERSION}.* requires version >= {_VERSION}")
_IN_JAXLIB = re.compile(r"(?:module|from|named) 'jaxlib[.']")


def install_jax(failure: Failure, releases: str = "") -> str:
    """Words that complete "run ...". Without `releases`, the installed jax is kept, since code pins it."""
    installed = public(failure.setup.packages.get("jax", ""))
    if not releases and not installed:
        return (
            '`pip install "jax[cuda12]==VERSION"` with the version that `pip show jax` gives '
            f"({_FIRST_WITH_PLUGIN} or later; upgrade jax only if your code allows it)"
        )
    releases = releases or f"=={installed}"
    both = f'`pip install "jax{releases}" "jaxlib{releases}"`'
    if releases.startswith("=="):
        # Some releases of jax have no jaxlib of their own, and use the one before.
        both = f'`pip install "jax{releases}" -U "jaxlib<={releases[2:]}"`'
    bound = re.search(r"(<=?|==)([\d.]+\d)", releases)
    if bound and numbers(bound[2]) <= numbers(_FIRST_ON_THE_INDEX):
        return f"{both} (add JAX's own index with -f, since the default one lacks most jaxlibs that old)"
    if failure.setup.platform not in (None, LINUX, LINUX_ARM):
        return both
    if bound and not (
        within(_FIRST_WITH_PLUGIN, releases) or numbers(bound[2]) > numbers(_FIRST_WITH_PLUGIN)
    ):
        return f"{both} (for a GPU, take that jaxlib's +cuda build from JAX's own index)"
    extra = "cuda13" if "jax-cuda13-pjrt" in failure.setup.packages else "cuda12"
    return f'`pip install "jax[{extra}]{releases}"`'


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
            fix += f" If the code was written for jaxlib {too_old[1]}, install jax=={too_old[1]} instead."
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
    jax, jaxlib = (public(failure.setup.packages.get(name, "")) for name in ("jax", "jaxlib"))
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
