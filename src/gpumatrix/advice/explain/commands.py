"""Fits the commands in a fix to the Python, the packages and the system that failed."""

import re

from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.advice.explain.specifiers import is_specifier
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.target import WINDOWS
from gpumatrix.verdicts.versions import installable, numbers, supports_python, within

_EMBEDDED = re.compile(
    r"([A-Za-z]:\\.*(?:python_embedd?ed|\\runtime|\\system\\python))\\+[Ll]ib\\+site-packages"
)
_VENV_ON_WINDOWS = re.compile(r"([A-Za-z]:\\.*\\\.?venv)\\+[Ll]ib\\+site-packages")
_VENV = re.compile(r"(/.*/\.?venv)/lib(?:64)?/python[\d.]+/site-packages")
_NEEDS_NO_QUOTES = re.compile(r"[\w./\\:+-]+")
_PIP = re.compile(r"(^|`|&& )pip ")
_UV = re.compile(r"(^|`|&& )uv (pip \w+)")
# The commands that come from check say which Python they need themselves.
_INSTALLS = re.compile(r"`(?:uv )?pip install [^`]+`(?! \(needs [^)]*Python)")
_REQUIREMENT = re.compile(r'[ "]([\w-]+)(?:\[[\w,-]+\])?([<>=][^"` +]+)')
_PINNED = re.compile(r'`pip install "?([\w-]+)([<>=][^" `]+)"?`')
_SETTING = r'[A-Z][A-Z\d_]+=(?:"[^"`]*"|[^\s`$"]+)'
_SETS_VARIABLES = re.compile(rf"`(?:export ((?:{_SETTING} ?)+)(?=`)|((?:{_SETTING} )+)(?=pip ))")


def fit_to_setup(fix: str, setup: LoggedEnvironment) -> str:
    if setup.platform == WINDOWS:
        fix = _for_windows(fix)
    fix = _with_pins_met(_with_python_needed(fix, setup.python), setup.packages)
    return for_interpreter(fix, setup)


def _for_windows(fix: str) -> str:
    def for_cmd(found: re.Match[str]) -> str:
        settings = [each.replace('"', "") for each in re.findall(_SETTING, found[1] or found[2])]
        commands = " && ".join(f'set "{each}"' for each in settings)
        # Settings that stood before a command must be chained to it.
        return f"`{commands} && " if found[2] else f"`{commands}"

    return _SETS_VARIABLES.sub(for_cmd, fix.replace('install "triton<', 'install "triton-windows<'))


def _with_pins_met(fix: str, packages: dict[str, str]) -> str:
    """Says so after each command that would change nothing."""

    def annotate(command: re.Match[str]) -> str:
        package, releases = command.groups()
        if "uninstall" in fix[: command.start()]:
            return command[0]
        if is_specifier(releases) and within(packages.get(package, ""), releases):
            return f"{command[0]} (the log shows {package} {packages[package]} already)"
        return command[0]

    return _PINNED.sub(annotate, fix)


def for_interpreter(text: str, setup: LoggedEnvironment) -> str:
    """The `pip` on the PATH often belongs to another Python than the one that an application brings."""
    python = _interpreter(setup)
    if python is None:
        return text
    # An environment that uv made holds no pip, and uv's usual name for one is .venv.
    may_lack_pip = setup.read_from or ".venv" in python
    pip = f"pip --python {python}" if may_lack_pip else f"{python} -m pip"
    text = _PIP.sub(lambda found: f"{found[1]}{pip} ", text)
    if python.endswith("python.exe") and not (setup.read_from or "\\Scripts\\" in python):
        # Whoever uses a portable application seldom has uv. As a module, it installs for its own Python.
        return _UV.sub(lambda found: f"{found[1]}{pip} install uv && {python} -m uv {found[2]}", text)
    return _UV.sub(lambda found: f"{found[0]} --python {python}", text)


def _interpreter(setup: LoggedEnvironment) -> str | None:
    if setup.read_from:
        return setup.read_from if _NEEDS_NO_QUOTES.fullmatch(setup.read_from) else None
    site = re.sub(r"\\+", r"\\", setup.site_packages or "")
    if embedded := _EMBEDDED.fullmatch(site):
        return f"{embedded[1]}\\python.exe"
    if venv := _VENV_ON_WINDOWS.fullmatch(site):
        return f"{venv[1]}\\Scripts\\python.exe"
    if venv := _VENV.fullmatch(site):
        return f"{venv[1]}/bin/python"
    # Packages in another installation show that the portable application was not run by its own Python.
    return None if "\\lib\\site-packages" in site.lower() else setup.embedded_python


def _with_python_needed(fix: str, python: str | None) -> str:
    """Says so after each command whose releases have no wheel for this Python."""

    def annotate(command: re.Match[str]) -> str:
        for package, releases in _REQUIREMENT.findall(command[0]):
            if python and (needed := _other_python(package, releases, python)):
                return f"{command[0]} (under Python {needed}, since it has no wheel for {python})"
        return command[0]

    return _INSTALLS.sub(annotate, fix)


def _other_python(package: str, releases: str, python: str) -> str | None:
    """A Python for these releases, if none of them has a wheel for this one."""
    if not is_specifier(releases):
        return None
    wheels = [
        wheel for wheel in installable(load_catalog(), package, None) if within(wheel.version, releases)
    ]
    if not (wheels and wheels[0].pythons) or any(supports_python(wheel, python) for wheel in wheels):
        return None
    later = [each for each in wheels[0].pythons if numbers(each) > numbers(python)]
    return later[0] if later else wheels[0].pythons[-1]
