"""A package's releases that use another major of a library than the missing one."""

import re
from itertools import groupby

from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.remedies.toolkits import USUAL_CUDA, likely_major, machine_rules_out
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.facts import WheelFacts
from gpumatrix.model.families import family_of
from gpumatrix.verdicts.versions import installable, within

_LINUX_NAME = re.compile(r"lib([a-zA-Z]+)[\w-]*\.so\.(\d+)")
WINDOWS_NAME = re.compile(r"([a-zA-Z]+)[a-z_-]*64_(\d\d?)")
# The major of these is CUDA's own, so the log shows which one the machine has.
_NUMBERED_LIKE_CUDA = ("cublas", "cudart")


def _library_and_major(file: str) -> tuple[str, int] | None:
    """The same for `libcudnn_ops.so.9`, `libcudnn.so.9` and `cudnn64_9.dll`."""
    match = _LINUX_NAME.match(file) or WINDOWS_NAME.match(file)
    return (match[1].removesuffix("Lt"), int(match[2])) if match else None


def _major_needed(wheel: WheelFacts, library: str) -> int | None:
    files: list[str] = []
    for entry in family_of(wheel.name).entries:
        if within(wheel.version, entry.versions):
            files += entry.opens
    for each in wheel.libraries:
        files += each.needed
    if library != "cudnn":
        for each in wheel.libraries:
            files += each.opens
    for name, major in filter(None, map(_library_and_major, files)):
        if name == library:
            return major
    return None


def release_for_other_major(asker: str | None, file: str, failure: Failure) -> str:
    """The asker's releases that use the neighbouring majors of the library."""
    wanted = _library_and_major(file)
    if not (asker and wanted):
        return ""
    library, missing = wanted
    wheels = list(installable(load_catalog(), asker, failure.setup.python))[::-1]
    runs = {}
    for major, run in groupby(wheels, lambda wheel: _major_needed(wheel, library)):
        runs[major] = [wheel.version for wheel in run]
    choices = []
    for major in (missing + 1, missing - 1):
        if major in runs and _suits_machine(library, major, missing, failure):
            first, last = runs[major][0], runs[major][-1]
            releases = f"=={first}" if first == last else f">={first},<={last}"
            if last == wheels[-1].version:
                releases = f">={first}"
            choices.append(f'`pip install "{asker}{releases}"` uses {library} {major}')
    if library == "cudnn" and missing in runs and _major_needed(wheels[-1], library) is None:
        choices.append(f'`pip install "{asker}>={runs[None][0]}"` needs no cuDNN')
    return ", and ".join(choices)


def _suits_machine(library: str, major: int, missing: int, failure: Failure) -> bool:
    logged = likely_major(failure)
    if library in _NUMBERED_LIKE_CUDA and (
        machine_rules_out(str(major), failure) or logged not in ("", str(major))
    ):
        return False
    # Few machines still have CUDA 11 unless the log says so.
    is_outdated = library not in ("cudnn", "cufft") and major < min(missing, int(USUAL_CUDA))
    return logged == str(major) or not is_outdated
