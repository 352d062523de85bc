"""Loads the signatures in `data/signatures`, each of which says what a known error message means."""

from enum import IntEnum
from functools import cache
from typing import Literal

import msgspec
from msgspec import Struct

from gpumatrix.advice.explain.phrases import Phrase
from gpumatrix.advice.explain.tracebacks import RaisedIn
from gpumatrix.files import DATA, read_data
from gpumatrix.model.verdict import Cause

Role = Literal[
    "error",  # names its cause
    "symptom",  # a real failure that says little about why
    "warning",  # names a cause, but the program goes on
    "hint",  # a warning that healthy programs print too
    "aside",  # about an optional feature; never the answer
    "consequence",  # follows some other failure
    "harmless",  # only looks like an error
]

_TABLES = ("lists", "distributions")  # the files that hold no signatures


class Breadth(IntEnum):
    """On one line, a narrower signature hides a broader one."""

    MESSAGE = 0
    FAMILY = 1
    # The rest say so little that they must match within one line, and one that reports an error.
    WORDING = 2
    EXCEPTION = 3
    ANY_ERROR = 4


class Signature(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    cause: Cause
    also: tuple[Cause, ...] = ()  # other causes of the same message, the likeliest first
    role: Role = "error"
    breadth: Breadth = Breadth.MESSAGE
    match: tuple[str, ...]  # any of these phrases
    near: tuple[str, ...] = ()  # needs one of these in the lines around it
    unless: tuple[str, ...] = ()  # and none of these close by
    above: tuple[str, ...] = ()  # needs one of these in the source line above; `unless` then covers that too
    raised_in: tuple[RaisedIn, ...] = ()  # where its traceback must end; empty: anywhere
    gpu_below: int | None = None  # needs a GPU known to be older than this `sm_NN`
    gpu_from: int | None = None  # needs a GPU known to be this `sm_NN` or newer
    gpu_unknown: bool = False  # needs a log that names no GPU
    # From this `sm_NN` on a GPU is not too old, unless the message names another.
    needs_gpu: int | None = None
    outranks_symptoms: bool = False  # on a symptom's line, its phrases give the cause
    message: str
    fix: str = ""
    otherwise: str = ""  # the fix for the first of `also`, where the log shows that the driver is new enough
    source: str  # where one of its wordings was read

    @property
    def is_vague(self) -> bool:
        return self.role == "symptom" or self.breadth >= Breadth.WORDING

    @property
    def depends_on_gpu(self) -> bool:
        return self.gpu_unknown or self.gpu_below is not None or self.gpu_from is not None


class CompiledSignature:
    """A signature with its phrases parsed."""

    def __init__(self, name: str, signature: Signature) -> None:
        self.name = name
        self.signature = signature
        self.match = [parse_phrase(text) for text in signature.match]
        self.near = [parse_phrase(text) for text in signature.near]
        self.above = [parse_phrase(text) for text in signature.above]
        self.unless = [parse_phrase(text) for text in signature.unless]


@cache
def load_lists() -> dict[str, list[str]]:
    return read_data("signatures/lists.toml")


@cache
def parse_phrase(text: str) -> Phrase:
    return Phrase(text, load_lists())


@cache
def load_signatures() -> tuple[CompiledSignature, ...]:
    files = sorted(path.name for path in (DATA / "signatures").glob("*.toml") if path.stem not in _TABLES)
    compiled = []
    for file in files:
        signatures = msgspec.convert(read_data(f"signatures/{file}"), dict[str, Signature])
        for name, signature in signatures.items():
            compiled.append(CompiledSignature(name, signature))
    return tuple(compiled)
