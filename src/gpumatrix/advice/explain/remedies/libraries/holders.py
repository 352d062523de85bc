"""Which of NVIDIA's wheels holds a library, and the steps that supply it from there."""

import re
from functools import cache
from typing import NamedTuple

import msgspec

from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.remedies.toolkits import (
    CUDNN_9_BEFORE_TURING,
    cudnn_of_torch,
    export_first,
    site_folder,
)
from gpumatrix.files import read_data
from gpumatrix.model.target import LINUX, WINDOWS
from gpumatrix.verdicts.drivers import toolkit_dropped
from gpumatrix.verdicts.versions import numbers, within


class Holder(NamedTuple):
    distribution: str
    first: str  # the first and the last release that have the file
    last: str
    folder: str  # below site-packages

    @property
    def cuda(self) -> str:
        """From CUDA 13 on, the toolkit's wheels have no suffix."""
        suffix = re.search(r"-cu(\d+)$", self.distribution)
        return suffix[1] if suffix else "13"


@cache
def _holders(platform: str) -> dict[str, list[Holder]]:
    return msgspec.convert(read_data("wheel_libraries.toml")[platform], dict[str, list[Holder]])


def holders_of(file: str) -> list[Holder]:
    return _holders(WINDOWS if file.endswith(".dll") else LINUX).get(file, [])


def _last_release(distribution: str) -> tuple[int, ...]:
    releases = []
    for holders in (*_holders(LINUX).values(), *_holders(WINDOWS).values()):
        releases += [numbers(holder.last) for holder in holders if holder.distribution == distribution]
    return max(releases)


def versions_with(file: str, holder: Holder) -> str:
    """The specifier for the releases that have the file, or "" if all of them have it."""
    if "builtins" in file:
        return f"=={holder.first}.*"
    if "cudnn" not in file and numbers(holder.last) < _last_release(holder.distribution):
        # Later releases have dropped the file, or changed the number in its name.
        major, minor = numbers(holder.last)
        return f">={holder.first},<{major}.{minor + 1}"
    if "cudnn" in file or "-cu1" not in holder.distribution:
        return f"=={numbers(holder.first)[0]}.*"
    return ""


def supply_from_wheel(file: str, holder: Holder, failure: Failure) -> str:
    requirement = holder.distribution + versions_with(file, holder)
    if requirement.endswith("cudnn-cu12==9.*") and toolkit_dropped("13.0", failure.setup.gpu or ""):
        requirement = holder.distribution + CUDNN_9_BEFORE_TURING
    site = site_folder(failure)
    installed = failure.installed(holder.distribution)
    if within(installed, versions_with(file, holder)):
        install = f"{holder.distribution} {installed} is installed and holds it, so only"
    elif "cudnn" in file and (numbers(holder.first)[0] < 9 or cudnn_of_torch(failure) == 8):
        # In site-packages it would replace the other cuDNN, which torch needs.
        target = f"cudnn{numbers(holder.first)[0]}"
        site = f"%CD%\\{target}" if failure.on_windows else f"$PWD/{target}"
        variant = " (-cu11 for a program on CUDA 11)" if holder.cuda == "12" else ""
        install = f'`pip install --target {target} "{requirement}"`{variant}, then'
    else:
        install = f'`pip install "{requirement}"`, then'
    if file.endswith(".dll"):
        folder = "\\".join([site, *holder.folder.split("/")])
        toolkit = f"cuDNN {numbers(holder.first)[0]}" if "cudnn" in file else f"CUDA {holder.cuda}"
        add = f"add {folder} to PATH"
        # Python's own loader, which words its error this way, does not search PATH.
        if "Could not find module" in failure.message:
            add = f"give {folder} to os.add_dll_directory before the import"
        return f"{install} {add}. NVIDIA's installer of {toolkit} has it too."
    export = export_first(f"{site}/{holder.folder}")
    return f"{install} {export} before Python starts. The folder of a copy from NVIDIA's installer does too."
