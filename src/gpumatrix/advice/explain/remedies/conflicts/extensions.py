"""A compiled extension that was built for another torch, and how to bring the two together."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.conflicts.companions import pair_with_torch
from gpumatrix.advice.explain.remedies.libraries.holders import holders_of
from gpumatrix.advice.explain.remedies.projects import FORCE_BUILD, PYG_EXTENSIONS
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS, command_for
from gpumatrix.advice.explain.text import dotted
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.families import TORCH, family_of
from gpumatrix.model.target import LINUX
from gpumatrix.verdicts.requirements import required_torch
from gpumatrix.verdicts.torch_builds import has_cxx11_abi
from gpumatrix.verdicts.versions import local_label, public, release_of, within

_TORCH_SYMBOL = re.compile(
    r"undefined symbol: (?:_Z\w{1,4}(?:2at|3c10|4c10d|5torch|6caffe2)|aoti_torch|torch_|TH[PC])"
    r"|Symbol not found: __Z|Could not load this library|libtorch_\w+\.so: cannot"
    r"|DLL load failed|WinError 127|entry point .{0,200}@(?:at|c10|torch)@|entry point (?:aoti_)?torch_"
    r"|Could not find module"
)
_MODULE = re.compile(r"\b(?:(?<!-)(\w{1,60})/(?=_))?(\w{1,60})\.(?:cpython-|abi3)[\w-]{0,40}\.so: undefined")
_ABOUT_WINDOWS = re.compile(r"DLL load failed|WinError 127|Could not find module")
# Windows says this of any DLL that is absent, and "procedure" of one that lacks a function.
_DLL_ABSENT = re.compile(r"module could not be found|Could not find module")
_COMPILED_ON_FIRST_USE = re.compile(r"torch_extensions[/\\]")
_SPLIT_LIBRARY = re.compile(r"libtorch_cuda_(?:cu|cpp)\.so")
# std::string is mangled as `Ss` in the old C++ ABI, and lies in the namespace __cxx11 in the new.
_NEW_ABI = re.compile(r"undefined symbol: _Z\w*cxx11")
_OLD_ABI = re.compile(r"undefined symbol: _Z\w*(?:RK|[EP_])Ss(?![a-z]{4})")
# torch 2.2 replaced these types of its own with the standard library's.
_BEFORE_TORCH_2_2 = re.compile(r"undefined symbol: _Z\w*(?:3c10|NS\d?_)(?:7variant|8optional)")
_BUILT_IN_PLACE = re.compile(r"(?:^|[ :])/(?![^ :]*-packages/)[^ :]+\.so: undefined")
# The index has only their source, so pip compiles them. Of others it has a wheel, or an unrelated package.
_SOURCE_ON_THE_INDEX = (*FORCE_BUILD, "deepspeed", "horovod")
_OPTIONAL_ON_WINDOWS = ("flash-attn", "sageattention")
# The catalog lacks these, but they too pin the torch that they were built for.
_PIN_THEIR_TORCH = ("tensorrt-llm", "torch-tensorrt")
# Ranges of torch, each with a release of flash-attn that has wheels for it.
_FLASH_ATTN_FOR = {">=2.3,<2.7": "2.7.4.post1", ">=2.7,<2.9": "2.8.3"}
# Windows names no symbol, so only names show that a module is an extension of torch.
_HAS_TO_DO_WITH_TORCH = re.compile(
    r"torch|xformers|flash_attn|mmcv|exllama|awq|_(?:C|ext|cuda|qattn|fused)\b"
)


def built_for_other_torch(failure: Failure) -> Advice | None:
    if old := _SPLIT_LIBRARY.search(failure.line):
        last = holders_of(old[0])[0].last
        return Advice(
            f"Install the build of {{package}} for your torch, or rebuild it. Or use the CUDA build of the "
            f"torch that it was made for, such as {{torch:=={last}.*}}.",
            f"An extension needs {old[0]}, so it was built for a CUDA build of torch {last} or older.",
        )
    package = failure.package
    if not _TORCH_SYMBOL.search(failure.line):
        return None
    is_about_torch = not failure.framework and _HAS_TO_DO_WITH_TORCH.search(f"{package} {failure.line}")
    if package and _ABOUT_WINDOWS.search(failure.line) and not is_about_torch:
        return Advice(
            "Install the current Visual C++ Redistributable, and reinstall {package} in a new environment. "
            "If it stays, take other copies of its DLLs off PATH, or try the release before.",
            "A DLL that the package uses is absent, or is another version than the package was built with.",
        )
    if _COMPILED_ON_FIRST_USE.search(failure.line):
        return Advice(
            "Delete the torch_extensions folder that the message names, and run again, which compiles the "
            "extension for this torch.",
            "An extension in torch's cache was compiled for another torch.",
        )
    if package is None:
        return _of_unknown_package(failure)
    if package == TORCH:
        runtime = (
            " If it stays, install the current Visual C++ Redistributable." if failure.on_windows else ""
        )
        return Advice(
            "Take any other libtorch off the library path. If there is none, uninstall torch until pip and "
            "conda find none, and install it again from the index that it came from: {same_torch}." + runtime,
            "torch's own libraries did not load, most often because two installations are mixed.",
        )
    torch = public(failure.installed(TORCH))
    message = f"{package} was built against another torch than {torch or 'the one installed'}."
    fix = _matching_build(package, torch, failure)
    if _DLL_ABSENT.search(failure.line):
        return Advice(
            f"{fix} If it is the right build, install the CUDA toolkit that it was built with.",
            f"A DLL that {package} needs is absent, most often because it was built for another torch or "
            "CUDA.",
        )
    return _with_abi(Advice(fix, message), package, failure)


def _of_unknown_package(failure: Failure) -> Advice | None:
    module = _MODULE.search(failure.line)
    if module is None:
        return None
    name = dotted(module)
    # Scripts that run in a checkout import from it, so a copy in site-packages would not reach them.
    source = "-e ." if _BUILT_IN_PLACE.search(failure.line) else "."
    advice = Advice(
        f"Rebuild the project that {name} comes from: in its source folder, delete build/ and the old "
        f".so files, and run `pip install --no-build-isolation --no-cache-dir {source}`. Or install its "
        "wheel for your torch, or go back to the torch that it was built for.",
        f"{name} was built against another torch than the one installed.",
    )
    return _with_abi(advice, name, failure)


def _matching_build(package: str, torch: str, failure: Failure) -> str:
    if package in (*COMPANIONS, *PYG_EXTENSIONS):
        return pair_with_torch(failure, package)
    if failure.torch_is_unreleased:
        return (
            f"torch {torch} is a nightly or a vendor's build, which prebuilt wheels seldom fit. "
            f"{_compile(package, failure)} Or go back to a released torch."
        )
    if _BUILT_IN_PLACE.search(failure.line):
        return (
            f"In {package}'s source folder, delete build/ and the old .so files, and compile it beside the "
            "torch that you use: `pip install --no-build-isolation -e .`."
        )
    if package in _OPTIONAL_ON_WINDOWS and failure.on_windows:
        return (
            f"Install the wheel of {package} that is named for your torch, CUDA and Python. Or run `pip "
            f"uninstall -y {package}`: most programs then use another attention. Compiling it takes "
            "hours, and a portable Python lacks the headers for that."
        )
    if package == "flash-attn":
        return _flash_attn_for(torch, failure)
    if package in ("mmcv", "mmcv-full"):
        return (
            "Note the release in `pip list`, and run `pip uninstall -y mmcv mmcv-full`. Then run `mim "
            "install --no-cache-dir mmcv==VERSION` (mmcv-full for 1.x), which picks or compiles the "
            "build for your torch and CUDA."
        )
    if package in _PIN_THEIR_TORCH:
        return _install_its_torch(package)
    family = family_of(package)
    pins_torch = family.brings_torch and not family.fits_one_torch and package not in _SOURCE_ON_THE_INDEX
    if pins_torch and load_catalog().versions(package):
        return _as_a_pair(package, torch, failure)
    return (
        f"If {package} has a wheel that is named for your torch, CUDA and Python, install that. "
        f"{_compile(package, failure)} Or go back to the torch that it was built for."
    )


def _flash_attn_for(torch: str, failure: Failure) -> str:
    install = "pip install --no-build-isolation --no-cache-dir"
    compile_it = _compile("flash-attn", failure)
    if not torch:
        choices = " and ".join(f"{pin} for torch{torches}" for torches, pin in _FLASH_ATTN_FOR.items())
        return (
            f"See `pip show torch flash-attn`. Unless you have it already, run `{install} "
            f"flash-attn==VERSION`, with {choices}. {compile_it}"
        )
    installed = public(failure.installed("flash-attn"))
    for releases, flash_attn in _FLASH_ATTN_FOR.items():
        if within(torch, releases) and installed != flash_attn:
            return f"Run `pip uninstall -y flash-attn` and `{install} flash-attn=={flash_attn}`. {compile_it}"
    return f"{compile_it} Or install another wheel of it that is named for torch {torch}, if there is one."


def _compile(package: str, failure: Failure) -> str:
    if package == "apex":
        return (
            "To compile it for your torch, uninstall it, and in a clone of NVIDIA/apex delete any build/ "
            "folder and run `APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .`; an old "
            "clone takes `python setup.py install --cpp_ext --cuda_ext`."
        )
    if package not in _SOURCE_ON_THE_INDEX:
        return (
            f"To compile it for your torch, uninstall it, and in a clone of {package} delete any build/ "
            "folder and run `pip install --no-build-isolation .`, with any options that its README gives."
        )
    version = public(failure.installed(package))
    # Without a version pip would take the newest release, which the application may not fit.
    pin = f"{package}=={version or 'VERSION'}"
    which = "" if version else ", with the version that `pip list` gives"
    setting = f"set {FORCE_BUILD[package]}=TRUE and " if package in FORCE_BUILD else ""
    return (
        f"To compile it for your torch, {setting}run "
        f"`pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation {pin}`{which}."
    )


def _as_a_pair(package: str, torch: str, failure: Failure) -> str:
    version = failure.installed(package)
    wheel = release_of(load_catalog(), package, version) if version else None
    needed = required_torch(wheel) if wheel else None
    keep_torch = command_for(failure, f"=={torch}", beside=package) if torch else None
    if needed and public(needed) != torch:
        fix = f"{package} {version} is built for torch {needed}: run {{torch:=={public(needed)}}}."
        return f"{fix} Or keep your torch: {keep_torch}." if keep_torch else fix
    if needed:
        return (
            f"{package} {version} is made for torch {torch}, so one of the two is another build, as from "
            f"conda or for another CUDA, or a second copy is loaded. Install {package}=={public(version)} "
            "with pip in a new environment, where it brings its own build of torch."
        )
    fix = f"Each release of {package} is built for one torch."
    if keep_torch:
        fix += f" Install the one for yours: {keep_torch}."
    elif package == "xformers":
        fix += (
            " Run `pip install -U xformers torch==VERSION`, with the version that `pip show torch` gives and "
            "the index that torch came from, and pip finds the one for yours."
        )
    elif family_of(package).kernels_are_optional:
        fix += " Install the one that its README names for yours, which `pip show torch` gives."
    else:
        fix += f" {_install_its_torch(package)}"
    return f"{fix} Or uninstall it: most programs run without xformers." if package == "xformers" else fix


def _install_its_torch(package: str) -> str:
    return (
        f"`pip check` names the torch that the installed {package} asks for; install that one. If it names "
        f"none, install {package} in a new environment, where it brings its own build of torch."
    )


def _with_abi(advice: Advice, package: str, failure: Failure) -> Advice:
    """Adds what the symbol says of the extension's C++ ABI, where torch's differs or may differ."""
    is_new = bool(_NEW_ABI.search(failure.line))
    if package in COMPANIONS or not (is_new or _OLD_ABI.search(failure.line)):
        return advice
    setup = failure.setup
    torch = failure.installed(TORCH)
    if torch and has_cxx11_abi(torch, local_label(torch), setup.platform or LINUX) == is_new:
        return advice
    fix, message = advice.fix, advice.message
    is_before_2_6 = within(setup.python or "", "<3.9") or _BEFORE_TORCH_2_2.search(failure.line)
    if is_new and package in FORCE_BUILD:
        fix += " For a torch before 2.7, the wheel's name must say cxx11abiFALSE."
    elif not (is_new or is_before_2_6) and (not torch or within(torch, "==2.6.*")):
        fix += " If torch is 2.6.0+cu126, its cu124 build has the C++ ABI that this symbol needs."
    if torch and is_new:
        message += (
            " The symbol has the C++11 ABI, which torch's wheels have only from 2.7, and in 2.6.0+cu126."
        )
    elif torch:
        message += " The symbol has the old C++ ABI, which torch gave up in 2.6.0+cu126 and from 2.7 on."
    return Advice(fix, message)
