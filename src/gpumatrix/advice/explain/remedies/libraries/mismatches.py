"""A CUDA library that was loaded in another release than the program needs."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.libraries.holders import holders_of
from gpumatrix.advice.explain.remedies.toolkits import (
    MAJORS_WITH_WHEELS,
    USUAL_CUDA,
    export_first,
    library_path,
    likely_major,
    site_folder,
)
from gpumatrix.advice.explain.text import as_clause
from gpumatrix.model.families import TORCH
from gpumatrix.verdicts.nvidia import is_nvidia
from gpumatrix.verdicts.versions import numbers

# A cuDNN is written as 8.6.0, (8, 6, 0), 8600 or, from 9 on, 90100.
_CUDNN = r"\(?(\d(?:\.|, )\d+|\d{4,5})"
_LOADED_FIRST = re.compile(rf"runtime CuDNN library: {_CUDNN}.{{0,50}}? was compiled with:? {_CUDNN}")
_WANTED_FIRST = re.compile(
    rf"(?:compiled +against|compiled with CUDNN|linked against cuDNN) {_CUDNN}.{{0,8}}"
    rf" but [A-Za-z ]{{1,40}}{_CUDNN}"
)
_SYMBOL_VERSION = re.compile(r"__nvJitLink\w+?_(\d+)_(\d+)")
_LACKS_SYMBOL = re.compile(
    r"([\w./+-]{1,300}\.so(?:\.\d+){0,3}) ?: ?(?:undefined symbol:|symbol) "
    r"(?:_ZN\d+|__)?(cu[a-z]+|nccl|nv[a-z]+)?"
)
_IN_LIBRARY = re.compile(r"version (lib(?:cublas|cusparse|cusolver|cufft)\w*\.so\.\d+)")
_NVIDIAS_FILE = re.compile(r"lib(?:cudnn|cublas|cusparse|cusolver|cufft)[^/]*$")
# Only these characters are taken, because the path goes into commands.
_PLAIN_PATH = re.compile(r"/[\w./+-]+")


def _cudnn(text: str) -> tuple[int, int]:
    if not text.isdigit():
        major, minor = re.split(r"\.|, ", text)
        return int(major), int(minor)
    return int(text[0]), int(text[1:-2])


def other_cudnn(failure: Failure) -> Advice | None:
    if found := _LOADED_FIRST.search(failure.message):
        loaded_text, wanted_text = found.groups()
    elif found := _WANTED_FIRST.search(failure.message):
        wanted_text, loaded_text = found.groups()
    else:
        return None
    loaded, wanted = _cudnn(loaded_text), _cudnn(wanted_text)
    if loaded == wanted:
        return None
    have, want = ("{}.{}".format(*each) for each in (loaded, wanted))
    # Early releases take only their own minor, and later ones any higher minor too.
    is_exact = wanted < (8, 0) and (wanted_text.isdigit() or wanted < loaded < (wanted[0] + 1,))
    if is_exact or wanted < (7, 0):
        fix = (
            f"Replace it with cuDNN {want} for your CUDA, from where the other came (NVIDIA's archive or "
            f"conda), or move to a release of the framework for cuDNN {have}. Check too that the intended "
            "environment is active."
        )
    else:
        fix = _later_cudnn(wanted, failure)
    if "PyTorch" in failure.message:
        otherwise = as_clause(fix)
        fix = f"torch brings its own cuDNN, so first {_unset(failure)}. If it stays, {otherwise}"
    elif loaded[0] > wanted[0] and not is_exact:
        fix += f" If another package needs cuDNN {loaded[0]}, upgrade the framework instead."
    return Advice(fix, f"cuDNN {have} was loaded, and the framework was built for {want}.")


def _unset(failure: Failure) -> str:
    return "take any other off PATH" if failure.on_windows else "run `unset LD_LIBRARY_PATH`"


def _later_cudnn(wanted: tuple[int, int], failure: Failure) -> str:
    major = wanted[0]
    releases = f">={major}.{wanted[1]},<{major + 1}"
    lead = f"Install cuDNN {major}.{wanted[1]} or a later {major}.x"
    # conda-forge begins at 7.6, and its later 8.x would bring CUDA 12 to a framework for CUDA 11.
    pin = "={}.{}".format(*max(wanted, (7, 6))) if wanted < (8, 5) else releases
    conda = f'`conda install -c conda-forge "cudnn{pin}"`'
    if major < 8 or failure.uses_system_cuda or failure.framework in ("tensorrt", "paddle"):
        return (
            f"{lead} for your CUDA in place of the loaded one: with NVIDIA's package or archive, or under "
            f"conda with {conda}. Leave no other on {library_path(failure)}."
        )
    cuda = "13" if "cuda13" in failure.surroundings else likely_major(failure)
    if cuda not in MAJORS_WITH_WHEELS or (cuda == "13" and major == 8):
        # cuDNN 8.6 and older were made for CUDA 11 only.
        cuda = "11" if wanted < (8, 8) else USUAL_CUDA
    if failure.on_windows:
        put_first = "put {site}\\nvidia\\cudnn\\bin first on PATH"
    else:
        put_first = export_first("{site}/nvidia/cudnn/lib")
    fix = f'{lead}: `pip install "nvidia-cudnn-cu{cuda}{releases}"`, and {put_first}.'
    if failure.framework and TORCH in failure.setup.packages:
        fix += " pip may warn that torch pins another; separate environments avoid that."
    if failure.setup.conda:
        return f"{fix} If `conda list cudnn` shows the loaded one, use {conda} instead."
    return f"{fix} If the loaded one came from NVIDIA's installer, updating that does too."


def symbol_not_in_library(failure: Failure) -> Advice | None:
    """The file that asks for the symbol shows whether to rebuild it or to change what is loaded beside it."""
    found = _LACKS_SYMBOL.search(failure.message)
    if found is None:
        return None
    path = found[1]
    name = path.rpartition("/")[2]
    ldd = f"`ldd {path}`" if _PLAIN_PATH.fullmatch(path) else "`ldd` on it"
    if name.startswith("libnvrtc") and "symbol: nvrtc" in failure.message:
        # cuDNN looks these functions up by name, so the path is that of the library which lacks them.
        return Advice(
            f"Take {path.rpartition('/')[0] or 'its folder'} off LD_LIBRARY_PATH, or put the folder of the "
            "program's own CUDA libraries before it.",
            f"The {name} that was loaded is from an older CUDA than the program needs.",
        )
    if _NVIDIAS_FILE.search(path):
        if "-packages/" in path and _PLAIN_PATH.fullmatch(path):
            first = f"Run {export_first(path.rpartition('/')[0])}, or unset it."
        else:
            first = (
                "If the framework brings its own libraries, as torch does, run `unset LD_LIBRARY_PATH`. "
                "Otherwise put the folder of one complete copy first on it."
            )
        return Advice(
            f"{first} If it stays, remove all copies of that library but one (the system's, conda's, pip's); "
            f"{ldd} shows where its parts come from.",
            f"{name} was loaded beside another part of CUDA or cuDNN that is from another release.",
        )
    if found[2] and f"/{TORCH}/lib/" not in path:
        return _older_library(name, ldd, failure) or Advice(
            f"{ldd} shows which CUDA libraries are loaded. If one is a stray or older copy, put the right "
            f"one first on LD_LIBRARY_PATH. Otherwise compile {name} again with those libraries (from a "
            "clean build folder, or by reinstalling its package with --no-cache-dir), or install its "
            "package's build for them.",
            f"{name} needs a function that the loaded CUDA libraries lack, most often because it was built "
            "with another release of them.",
        )
    return None


def _older_library(name: str, ldd: str, failure: Failure) -> Advice | None:
    """Within a major these libraries only gain functions, so one that lacks a symbol is too old."""
    library = _IN_LIBRARY.search(failure.message)
    holders = holders_of(library[1]) if library and failure.package else []
    if not (library and len(holders) == 1):
        return None
    wheel = f"{holders[0].distribution}=={numbers(holders[0].first)[0]}.*"
    return Advice(
        f'{ldd} shows which copy is loaded. For the wheel\'s, run `pip install -U "{wheel}"`; for the '
        f"system's, update the toolkit. Or take an older {failure.package}, or compile it here.",
        f"The {library[1]} that was loaded is older than the one that {name} was built with.",
    )


def old_jit_linker(failure: Failure) -> Advice | None:
    """A symbol of nvJitLink carries the release that introduced it."""
    match = _SYMBOL_VERSION.search(failure.message)
    holders = holders_of(f"libnvJitLink.so.{match[1]}") if match else []
    if not (match and holders and is_nvidia(holders[0].distribution)):
        return None
    export = export_first(f"{site_folder(failure)}/{holders[0].folder}")
    message = f"A libnvJitLink older than {match[1]}.{match[2]} was loaded"
    if failure.setup.conda and "libcusparse" in failure.line and "nvidia/cusparse" not in failure.line:
        return Advice(
            f"Run `unset LD_LIBRARY_PATH`. If it stays, `conda install -c conda-forge "
            f'"libnvjitlink>={match[1]}.{match[2]},<{int(match[1]) + 1}"`.',
            f"{message} beside a later cuSPARSE.",
        )
    return Advice(
        f"Run `unset LD_LIBRARY_PATH`, or put the wheel's copy first: {export}. If that copy is the old one, "
        f'`pip install "{holders[0].distribution}>={match[1]}.{match[2]}"`.',
        f"{message}, most often the system's in place of the wheel's.",
    )
