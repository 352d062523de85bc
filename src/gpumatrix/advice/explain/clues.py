"""Picks up the driver, the platform and the installed versions from wherever a line mentions them."""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from gpumatrix.advice.explain.distributions import package_names
from gpumatrix.advice.explain.prose import NOT_INSTALLED, NOT_THIS_MACHINE, is_prose
from gpumatrix.advice.explain.setup import INTEL_MACOS, MACOS
from gpumatrix.advice.explain.text import dotted
from gpumatrix.model.families import TORCH
from gpumatrix.model.target import LINUX, LINUX_ARM, WINDOWS


class Trust(IntEnum):
    LOOSE = 0  # a person's shorthand, such as `torch 1.7` or `win10`
    MENTIONED = 1  # a path, or prose
    LISTED = 2  # one of several GPUs, in a tool's list of them
    REPORTED = 3  # a tool's own statement of what is there
    REPLACED = 4  # an installer has just put it there, so earlier readings are out of date


Clue = tuple[str, str, Trust]  # a field or a distribution, its value, and how far that can be trusted

UNAVAILABLE = "unavailable:"  # before a distribution's name, as the key of a clue

_OTHER_NAMES = {"pytorch": TORCH, "tensorflow-gpu": "tensorflow", "tensorflow_gpu": "tensorflow"}
_NAMES = "|".join(name.replace("-", "[-_]") for name in (*_OTHER_NAMES, *package_names()))
_VERSION = (
    r"(\d{1,4}\.\d{1,3}\.\d{1,3}(?:\.?(?:a|b|rc|post|dev)\d{1,10}){0,2}"
    r"(?:\+[a-z0-9]{1,30}(?:\.[a-z0-9]{1,30}){0,4})?)"
)
_HAS_VERSION = re.compile(r"\.\d(?!\d?[/\\])")
_NAMED = rf"(?<![\w.-])({_NAMES})"
_GAP = r"[ \t.]{0,60}+"

# All of these read lower-case text.
_REPORTED_PACKAGES = [
    # A row of `pip list`, pasted as an item of a list. uv's `- torch==2.1.0` is a removal.
    re.compile(rf"^[-*] ({_NAMES})[ \t]{{2,80}}+{_VERSION}\s{{0,4}}$"),
    re.compile(rf"^(?:\[pip3?\] |\+ )?({_NAMES})(?:==|[ \t]{{1,80}}+){_VERSION}(?:$|\s{{2}}|\s[/\\#])"),
    re.compile(rf"requirement already satisfied: ({_NAMES})(?![\w-]).{{0,400}} \({_VERSION}\)$"),
    re.compile(rf"(?:but you have|wrong version:|your installed) ({_NAMES})(?: |==){_VERSION}"),
    re.compile(rf"(pytorch) \S{{1,40}} with cuda \w{{1,6}} \(you have {_VERSION}"),
    re.compile(rf"{_NAMED} \S{{1,40}} yours is {_VERSION}"),
    re.compile(rf"the (pytorch) version \({_VERSION}\) is not compatible"),
]
_LABELLED_PACKAGE = re.compile(
    rf"{_NAMED}[`*]{{0,2}}[ ._]{{1,3}}(?:version(?:__)?|info)(?: \(gpu\?\))?"
    rf"{_GAP}[:=*]{{0,3}}{_GAP}v?{_VERSION}"
)
_MENTIONED_PACKAGE = re.compile(
    rf"{_NAMED}(?:\[[\w,-]{{1,30}}\])?(?:==|-|(?: ?[:=])? {{1,3}}v?|: {{4}}|[:=])"
    rf"{_VERSION}(?![\w*]|\.\*)"
)
_SERIES = re.compile(rf"{_NAMED}(?: version)?(?: is)?[ :=]{{1,3}}v?(\d\.\d\d?)(?![\w*+]|\.[\w*])")
# People write a build as `2.7.1 cu128` or `2.7.1 (cu128)` too, and answer a form's question with it alone.
_LOOSE_LABEL = re.compile(r"(?<=\.\d)(?: ?\+ | \+|,? \(?|[-_])(cu1[0-3]\d|cpu(?=\)|$))\b")
_LONE_BUILD = re.compile(r"[-* ]{0,4}([12]\.\d\d?\.\d\+cu1[0-3]\d)(?: \d\.\d\d?\.\d\+\w{3,5}){0,2}")
# pip prints a build's label, so only where pip wrote the line does its absence mean the default build.
_PIP_LISTS_TORCH = re.compile(
    r"^(?:\[pip3?\] torch==|\+ torch==|torch {2,80}\d)|successfully installed.* torch-\d"
    r"|already satisfied: torch(?![\w-])|^nvidia-cublas(?:-cu1\d)?=="
)
# An installer that finds no release was reading a list of wishes, which is often pasted beside its error.
_NOT_FOUND = re.compile(rf"no matching distribution found for ({_NAMES})(?![\w-])")
# Wheels that are refused or merely offered, and the markers of requirements, name other machines.
_OTHER_MACHINES = re.compile(
    r"(?<!\S)\S{1,300}\.whl is not a supported|(?:only has wheels|wheels are available|from versions"
    r"|skipping link|: markers |; ?(?:sys_platform|platform_machine|platform_system)).*"
)
_CUDA_OF_TORCH = re.compile(
    rf"(?:cuda used to build pytorch {{0,40}}:|torch cuda version|torch\.version\.cuda[:=]?){_GAP}(\d\d?\.\d)"
)
_DRIVER = re.compile(
    r"(?:driver[ _]version|kernel module|kernel reported version is|nvidia driver|\bdrivers?)"
    r"(?: is)?[ \t:=*]{1,60}+v?([3-9]\d\d\.\d{2,3}(?:\.\d\d)?)\b"
)
_KERNEL_DRIVER = re.compile(r"with kernel driver version ([3-9]\d\d\.\d{2,3}(?:\.\d\d)?)\b")
_DRIVER_IN_PROSE = re.compile(r"\bdriver(?: version)?(?: is)?[ :=]{1,3}r?([3-6]\d\d)\b(?!\.\d)")
_PYTHON = r"(2\.7|3\.\d\d?)\b"
_REPORTED_PYTHON = re.compile(
    r"(?:python[ _]version {0,40}+[:=*]{0,3} {0,40}|^(?:- )?python(?::? |==?)|using c?python )" + _PYTHON
)
_PYTHON_IN_PROSE = re.compile(rf"\bpython(?: is|[ :=-]{{0,4}}) ?{_PYTHON}(?![+/])")
_PYTHON_IN_PATH = re.compile(
    r"[/\\]python-?(2|3)\.?(\d\d?)(?:-32)?[/\\]|/include/python(3)\.(\d\d?)|cpython-(3)(\d\d?)m?[-/\\]"
)
_OS_FIELD = r"^\s{0,4}(?:[-*] )?(?:os|operating system|platform):\s"
_PLATFORMS = {
    WINDOWS: re.compile(
        r"\b[a-z]:\\\\?\w|(?<![^\s\"'])[c-h]:/\w|winerror|win_amd64|os: microsoft windows|\bwddm\b"
        r"|\\site-packages|\w\.dll\b|dll load failed"
        rf"|{_OS_FIELD}windows|^(?:- )?windows 1[01]\b|\[msc v\."
        r"|microsoft visual c\+\+ 14|compiler: cl is"
    ),
    MACOS: re.compile(
        r"/opt/homebrew/|macosx[_-]\d|/library/(?:frameworks|application support|caches)/|-darwin\.so"
        rf"|/osx-(?:arm)?64$|{_OS_FIELD}(?:mac ?os|os ?x\b|darwin)"
    ),
    INTEL_MACOS: re.compile(r"macosx[_-][\d_.]{1,8}[_-]x86_64"),
    LINUX_ARM: re.compile(r"aarch64"),
    LINUX: re.compile(r"x86_64-linux|linux[\d_]{0,6}[-_]x86_64|linux-\S{1,60}-x86_64"),
}
_PLATFORMS_IN_PROSE = {
    WINDOWS: re.compile(r"(?<![\w-])(?:windows|win ?(?:7|1[01]))\b(?!-)"),
    MACOS: re.compile(r"\b(?:mac ?os|os ?x|macbook|(?:my|on|on a) mac)\b"),
    LINUX: re.compile(r"(?<![\w/])(?:ubuntu|centos|debian|fedora|rhel|arch linux|colab|kaggle)(?![a-z/@])"),
}
_LINUX_LOADER = re.compile(r"cannot open shared object|undefined symbol: ")
_CONDA = re.compile(r"(?<!se)conda(?!\] could not)|miniforge|mambaforge")
_CONTAINER = re.compile(
    r"\bdocker|nvidia-container|containerd|\bpodman|kubelet|kubernetes|k8s|singularity|apptainer"
    r'|file "/(?:app|vllm-workspace)/'
)
# Only these characters are taken, because the path goes into commands.
_SITE_PACKAGES = re.compile(r"(?<![^\s\"'(])(?:[A-Za-z]:\\|/)[\w./\\+-]{1,200}?[/\\](?:site|dist)-packages")
_EMBEDDED_PYTHON = re.compile(r"python_embedd?ed|(comfyui_windows_portable)")
_AMD = re.compile(
    r"\+rocm|\bhip error|hiperror|radeon (?:\(tm\) )?(?:rx|pro)|instinct mi\d|c10_hip\.dll|zluda"
    r"|\b[5-9]\d00 ?xtx?\b|\brx ?[5-9]\d\d0?(?: ?xtx?|\b(?! (?:bytes|packets)))"
)
_WSL = re.compile(r"\bwsl2?\b|microsoft-standard|/mnt/c/users/")
_JETSON = re.compile(r"\b(?:jetson|jetpack|tegra)\b")
_APPLE_SILICON = re.compile(
    r"\b(?:apple|mac\w{0,4}(?: pro| air)?)[ ,(]{1,2}m[1-5]\b|\bm[1-5] (?:pro|max|ultra|mac\w*)\b"
)
# Clusters have /users, in lower case, and Windows has a drive before it.
_HOME_ON_MACOS = re.compile(r'File "/Users/')
_WORTH_READING = re.compile(
    rf"{_NAMES}|python|driver"
    r"|nvidia|kernel|:[\\/]|win|wddm|aarch64|linux|conda"
    r"|docker|contain|podman|kube|k8s|singul|apptain|/app/|-packages|dll|homebrew|macosx|forge"
    r"|rocm|hip ?error|radeon|instinct|zluda|\+cu1|00 ?xt|m\d |microsoft|compiler: cl"
    r"|shared object|undefined symbol|rx ?\d|jet[sp]|tegra|apple|mac|darwin|os ?x|/library/|/osx-|wsl|/mnt/c/"
    r"|ubuntu|centos|debian|fedora|rhel|colab|kaggle"
)


def clues_in(line: str, text: str) -> Iterator[Clue]:
    """`text` is the line as `spelt_out` gives it."""
    if _HOME_ON_MACOS.search(line):
        yield "platform", MACOS, Trust.MENTIONED
    if _WORTH_READING.search(text):
        yield from _clues(text)


def site_packages_in(line: str) -> str | None:
    folder = "-packages" in line and _SITE_PACKAGES.search(line)
    return folder[0] if folder else None


@lru_cache(maxsize=1024)
def _clues(text: str) -> tuple[Clue, ...]:
    return (*_packages(text), *_machine(_OTHER_MACHINES.sub("", text)), *_prose(text))


def _prose(text: str) -> Iterator[Clue]:
    if not is_prose(text) or NOT_INSTALLED.search(text):
        return
    for name, series in _SERIES.findall(text):
        yield _distribution(name), series, Trust.LOOSE
    for key, regex in (("python", _PYTHON_IN_PROSE), ("driver", _DRIVER_IN_PROSE)):
        for version in regex.findall(text):
            yield key, version, Trust.LOOSE
    for platform, regex in _PLATFORMS_IN_PROSE.items():
        if regex.search(text):
            yield "platform", platform, Trust.LOOSE


def _distribution(name: str) -> str:
    return _OTHER_NAMES.get(name) or canonicalize_name(name)


def _package_matches(text: str) -> Iterator[tuple[re.Match[str], Trust]]:
    if "successfully installed" in text:
        for match in _MENTIONED_PACKAGE.finditer(text):
            yield match, Trust.REPLACED
        return
    for regex in _REPORTED_PACKAGES:
        for match in regex.finditer(text):
            yield match, Trust.REPLACED if text.startswith("+ ") else Trust.REPORTED
    for regex, trust in ((_LABELLED_PACKAGE, Trust.REPORTED), (_MENTIONED_PACKAGE, Trust.MENTIONED)):
        matches = list(regex.finditer(text))
        if matches and not NOT_INSTALLED.search(text):
            for match in matches:
                yield match, trust


def _packages(text: str) -> Iterator[Clue]:
    if not_found := _NOT_FOUND.search(text):
        yield f"{UNAVAILABLE}{canonicalize_name(not_found[1])}", "", Trust.REPORTED
    if not _HAS_VERSION.search(text):
        return
    if ("torch" in text or "nvidia-" in text) and _PIP_LISTS_TORCH.search(text):
        yield "listed", "", Trust.REPORTED
    if lone := _LONE_BUILD.fullmatch(text):
        yield TORCH, lone[1], Trust.MENTIONED
    if "torch" in text:
        text = _LOOSE_LABEL.sub(r"+\1", text)
    for match, trust in _package_matches(text):
        try:
            version = str(Version(match[2]))
        except InvalidVersion:
            continue
        yield _distribution(match[1]), version, trust
    cuda = _CUDA_OF_TORCH.search(text)
    if cuda:
        yield "cuda", cuda[1], Trust.REPORTED


def _machine(text: str) -> Iterator[Clue]:
    # Forward compatibility gives its library's version first.
    kernel = _KERNEL_DRIVER.search(text)
    driver = kernel or _DRIVER.search(text)
    if driver and (kernel or not NOT_INSTALLED.search(text)):
        yield "driver", driver[1], Trust.REPORTED
    if "python" in text:
        reported = _REPORTED_PYTHON.search(text)
        in_path = _PYTHON_IN_PATH.search(text)
        if reported and "you have" not in text and not NOT_INSTALLED.search(text):
            yield "python", reported[1], Trust.REPORTED
        elif in_path:
            yield "python", dotted(in_path), Trust.MENTIONED
    if _CONDA.search(text):
        yield "conda", "", Trust.MENTIONED
    if _CONTAINER.search(text):
        yield "container", "", Trust.MENTIONED
    if embedded := _EMBEDDED_PYTHON.search(text):
        folder = "python_embeded" if embedded[1] else embedded[0]
        yield "embedded_python", f"{folder}\\python.exe", Trust.MENTIONED
    if _AMD.search(text):
        yield "amd", "", Trust.MENTIONED
    for key, regex in (("jetson", _JETSON), ("wsl", _WSL), ("apple", _APPLE_SILICON)):
        if regex.search(text) and not NOT_THIS_MACHINE.search(text):
            yield key, "", Trust.MENTIONED
    if _LINUX_LOADER.search(text):
        yield "linux_loader", "", Trust.MENTIONED
    for platform, regex in _PLATFORMS.items():
        if regex.search(text):
            yield "platform", platform, Trust.MENTIONED
