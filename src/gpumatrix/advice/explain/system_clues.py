"""Picks up what lies around Python: the CUDA toolkit, cuDNN, gcc and glibc. They go into `setup.system`."""

import re
from collections.abc import Iterator

from gpumatrix.advice.explain.clues import Clue, Trust
from gpumatrix.advice.explain.prose import NOT_INSTALLED, is_prose

SYSTEM = "system:"  # before a component's name, as the key of a clue

_IS = r"(?:[ _/]?(?:toolkit|compiler|version|is)){0,3}[ \t:=(*_-]{0,6}v?"
_MAJOR = r"(?:[5-9]|1[0-4])"
_CUDA = rf"({_MAJOR}\.\d)(?!\d)"
# A conda requirement and a device such as cuda:7 are not the toolkit.
_NAME_OF_TOOLKIT = r"(?<![\w:-])(?:cuda(?!toolkit[=-]|:\d\b(?!\.))|nvcc)"
# All of these read lower-case text.
_REPORTED = {
    "cuda": re.compile(
        rf"(?:cuda compilation tools, release|nvcc version[ .:]+|cuda compiler identification is nvidia"
        rf"|^cuda runtime version ?:) ?{_CUDA}"
    ),
    "cudnn": re.compile(r"loaded runtime cudnn library: ([4-9]\.\d\d?)\b"),
    "gcc": re.compile(r"(?:^gcc version ?: \(.{1,60}\)|c(?:xx)? compiler identification is gnu) (\d\d?)\.\d"),
    "glibc": re.compile(r"(?:with-glibc|libc version ?: glibc-)(2\.\d\d)\b"),
}
_IN_PATH = {
    "cuda": re.compile(rf"(?:/usr/local/cuda-|gpu computing toolkit[/\\]+cuda[/\\]+v){_CUDA}"),
    "gcc": re.compile(r"(?:/include/c\+\+/|/lib/gcc/[\w-]{1,30}/)(\d\d?)[./]"),
}
_IN_PROSE = {
    "cuda": re.compile(rf"{_NAME_OF_TOOLKIT}{_IS}({_MAJOR}\.\d|(?<= ){_MAJOR})(?![\dx]|\.x)"),
    "cudnn": re.compile(rf"\bcudnn{_IS}([4-9](?:\.\d\d?)?)\b"),
    "gcc": re.compile(rf"(?<!\[)\b(?:gcc|g\+\+){_IS}([4-9]|1\d)\b"),
    "glibc": re.compile(rf"\bglibc{_IS}(2\.\d\d)\b"),
}
_WORTH_READING = re.compile(r"cuda|cudnn|nvcc|gcc|gnu|\+\+|libc")
# nvidia-smi's CUDA is the newest that the driver runs, and the others are what a package was built with.
_NOT_THE_SYSTEMS = re.compile(
    r"nvidia-smi|driver version|nccl|jaxlib"
    r"|torch.{0,20}(?:with|\+) ?cuda|torch[ .]\w{0,8}.?cuda|cuda.{0,20}torch:"
)


def system_clues_in(text: str) -> Iterator[Clue]:
    if not _WORTH_READING.search(text):
        return
    readers = [(_REPORTED, Trust.REPORTED), (_IN_PATH, Trust.MENTIONED)]
    if is_prose(text) and not (NOT_INSTALLED.search(text) or _NOT_THE_SYSTEMS.search(text)):
        readers.append((_IN_PROSE, Trust.MENTIONED))
    for patterns, trust in readers:
        for name, pattern in patterns.items():
            for version in pattern.findall(text):
                yield SYSTEM + name, version, trust
