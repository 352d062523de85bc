"""A wheel or a release that is for other Pythons or systems, where the installer says which."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.specifiers import is_specifier
from gpumatrix.model.target import LINUX_ARM, WINDOWS
from gpumatrix.verdicts.versions import minor_release, numbers, within

_WHEEL_TAGS = re.compile(
    r"(?P<name>\w{1,60})-\d[^\s-]{0,80}(?:-\d\w{0,20})?-(?:cp(?P<major>[23])(?P<minor>\d\d?)|py[\w.]{1,8})-"
    r"(?P<abi>\w{1,10})-(?P<platform>[\w.]{1,100})\.whl is not a supported wheel"
)
_SYSTEMS = {
    "win32": "32-bit Windows",
    "win_amd64": "64-bit Windows",
    "macosx": "macOS",
    "aarch64": "Linux for Arm",
    "x86_64": "Linux for x86-64",
}
_SYSTEM_OF_PLATFORM = {WINDOWS: "Windows", LINUX_ARM: "Linux for Arm"}
_OWN_TAG = re.compile(
    r"(?:You're (?:on|using) [\w. ]{1,30}\(|with a matching [\w ]{1,30} tag \(e\.g\., )`(\w+)`"
)
_OFFERED_TAGS = re.compile(r"the following [\w ]{1,30}: ((?:`\w+`?,? ?)+)")
_GLIBC = re.compile(r"manylinux_2_(\d+)_(\w+)")
_REFUSED_PYTHON = re.compile(
    r"(?:a different Python:|Cannot install on Python version) (\d\.\d+[\d.]*)\S{0,6} "
    r"(?:not in '|only versions )([<>=!~\d.,* ]+)"
)
_USUAL_PYTHONS = [f"3.{minor}" for minor in range(6, 16)]
_FIRST_FROM_UV = (3, 8)
_NAMED_VENV = re.compile(r"[/\\]venv[/\\]")


def new_environment(python: str, failure: Failure) -> str:
    """Words that complete "make ..."."""
    again = f"the environment again with a 64-bit Python {python}"
    if failure.setup.conda or numbers(python) < _FIRST_FROM_UV:
        command = f"conda create -n py{python.replace('.', '')} python={python}"
        return f"{again} (`{command}`)"
    if failure.in_uv_project:
        return f"{again} (`uv python pin {python}`, which pyproject.toml's requires-python must allow)"
    if _NAMED_VENV.search(failure.surroundings):
        # uv would make .venv, and the application would go on using its own folder.
        return f"{again} (move the venv folder away, and run `uv venv --seed --python {python} venv` there)"
    return f"{again} (`uv venv --seed --python {python}`)"


def python_for(specifier: str, own: str | None) -> str | None:
    """The Python in this range that is nearest to the user's, though no older than it need be."""
    allowed = [each for each in _USUAL_PYTHONS if is_specifier(specifier) and within(f"{each}.99", specifier)]
    if not allowed:
        return None
    if own and numbers(own) > numbers(allowed[-1]):
        return allowed[-1]
    return "3.10" if "3.10" in allowed else allowed[0]


def python_refused(failure: Failure) -> Advice | None:
    found = _REFUSED_PYTHON.search(failure.message)
    if found is None:
        return None
    own, allowed = found[1], found[2].replace(" ", "")
    python = python_for(allowed, minor_release(own))
    if python is None:
        return None
    other = "a later" if numbers(python) < numbers(minor_release(own)) else "an earlier"
    return Advice(
        f"Make {new_environment(python, failure)}. Or take {other} release of the package.",
        f"This release of the package needs Python {allowed}, and this one is {own}.",
    )


def wheel_for_other_machine(failure: Failure) -> Advice | None:
    """A wheel's file name says which Python and which system it is for."""
    tags = _WHEEL_TAGS.search(failure.line)
    if tags is None:
        return None
    package, own, platform = tags["name"].replace("_", "-"), failure.setup.python, failure.setup.platform
    python = f"{tags['major']}.{tags['minor']}" if tags["major"] else None
    system = next((name for part, name in _SYSTEMS.items() if part in tags["platform"]), tags["platform"])
    for_python = f"Python {python}{' and later' if tags['abi'] == 'abi3' else ''} on " if python else ""
    message = f"This wheel of {package} is for {for_python}{system}."
    if platform and system != "any":
        own_system = _SYSTEM_OF_PLATFORM.get(platform, "macOS" if "macos" in platform else "Linux")
        if own_system not in system:
            return Advice(f"Take the wheel of {package} for {own_system}, if there is one.", message)
    if python and own and own != python and not (tags["abi"] == "abi3" and numbers(own) > numbers(python)):
        return Advice(
            f"Take the wheel with cp{own.replace('.', '')} in its name, for your Python {own}, or make "
            f"{new_environment(python, failure)}.",
            message,
        )
    fix = (
        "`python -m pip debug --verbose` lists the tags that fit; take the wheel that has one of them in its "
        "name. A 32-bit Python, an old pip or an old glibc refuses a wheel that looks right."
    )
    if python and not own and tags["abi"] != "abi3":
        fix = (
            "Take the wheel whose name has your Python (cp312 is 3.12) and your system, or make "
            f"{new_environment(python, failure)}. If both match already, upgrade pip, and check that this "
            "pip's Python is that one, and 64-bit: `pip debug --verbose` lists the tags that fit."
        )
    return Advice(fix, message)


def wheels_for_other_machines(failure: Failure) -> Advice | None:
    """uv names the tag that this machine needs, and those that the release has."""
    text = " ".join([failure.line, *failure.after[:8]])
    own, listed = _OWN_TAG.search(text), _OFFERED_TAGS.search(text)
    if not (own and listed):
        return None
    tags = re.findall(r"\w+", listed[1])
    minors = [int(tag[3:]) for tag in tags if re.fullmatch(r"cp3\d+", tag)]
    if own[1].startswith("cp3") and minors:
        python = f"3.{max(minors)}"
        return Advice(
            f"Make the environment again with Python {python} (`uv venv --python {python}`, or "
            f"`uv python pin {python}` in a project), or choose a release that has wheels for {own[1]}.",
            f"This release has wheels for {', '.join(tags)}, and this Python is {own[1]}.",
        )
    if glibc := _GLIBC.fullmatch(own[1]):
        needed = [int(tag[1]) for tag in map(_GLIBC.fullmatch, tags) if tag and tag[2] == glibc[2]]
        if needed and min(needed) > int(glibc[1]):
            return Advice(
                f"Use a newer Linux, or a container of one, with glibc 2.{min(needed)} or later. Or pin an "
                "older release of the package, from before its wheels needed that.",
                f"This system has glibc 2.{glibc[1]}, and the release's wheels need 2.{min(needed)}.",
            )
    return Advice(
        f"Pin a release, or choose an index, that has wheels for {own[1]}. In a project, add your platform "
        "to `tool.uv.required-environments` and lock again. If no release has any, leave the package out "
        "on this system.",
        f"This release has wheels only for {', '.join(tags)}, and this machine needs {own[1]}.",
    )
