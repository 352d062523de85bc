"""Picks up the GPU from a line that gives its compute capability or names the product."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

from gpumatrix.advice.explain.clues import Clue, Trust
from gpumatrix.advice.explain.prose import NOT_THIS_MACHINE, is_prose
from gpumatrix.errors import BadInput
from gpumatrix.gpus import describe, known_gpus, parse_gpu, spellings

# All of these read lower-case text.
_CAPABILITY = re.compile(
    r"with cuda capability sm_(\d{2,3})|(?:is of cuda capability|which is of compute capability \(cc\)"
    r"|(?<!minimum )(?<!required )(?<!min )compute capability:"
    r"|gpu has (?:compute )?capability|gpu's capability is|device is of cuda capability"
    r"|compute capability detected:) \(?(\d\d?(?:\.|, )\d)|current capability: (\d{2,3})\b"
)
_BRAND = r"\b(?:(?:nvidia|geforce|tesla|quadro|titan|jetson)\b|[gr]tx(?![a-z])|gt(?= \d))"
_MODEL = r"(?:[abhlv]\d{2,3}[a-z]?|[kp](?:40|80|100)|[lt]4|g[bh]\d{2,3})\b"
# A product may begin at any of several words, since people misspell the brand.
_BRANDED = re.compile(rf"(?=({_BRAND}[\w -]{{2,50}}))|(?<=gpu: )(?=((?!\d+\.\d)[\w -]{{2,50}}))")
_BARE_MODEL = re.compile(rf"(?:(?<![\w/\\.=@-])|(?<=\dx))(?=({_MODEL}(?![/\\:=]|\.\w)[\w -]{{0,40}}))")
# A name of two or three characters has other meanings, so it needs one of these words or a line of its own.
_SHORT_MODEL = re.compile(r"[a-z]\d\d?\b")
_ABOUT_HARDWARE = re.compile(r"gpu|card|colab|kaggle|\d ?gb?\b|\d ?[x*]|x ?\d|\b(?:on|using) an? |^\w{2,3}$")
_GEFORCE = r"(1[06][5-8]0|[2-5]0[5-9]0)"
# A GeForce is often named by its number alone, which counts only beside a word that makes it one.
_GEFORCE_NUMBER = re.compile(
    r"(?:\b(?:gpu|graphics card|nvidia|[gr]tx)(?: is)?[ :-]{0,3}(?:an? )?|\b(?=\d{4} ?ti\b))"
    rf"{_GEFORCE}(?: ?ti|[ds])?\b(?!\.\d| ?[kmg]i?b)"
)
_NUMBER_IN_PROSE = re.compile(
    rf"(?:\b(?:an?|my|on|using|card is) |\b\d ?[x*] ?){_GEFORCE}d?\b"
    r"(?!\.\d| ?[kmg]i?b| ?[x*] ?\d\d|-| (?!gpus|cards|is|was|has|gives)[a-z]+s\b)"
)
_IN_LIST_OF_GPUS = re.compile(r"^\W{0,8}\d\b(?! ?[x*])|\b(?:gpu|device|cuda)[ :#]{0,2}\d\b(?!\.)")
_CLAUSE_END = re.compile(r"[,;] | (?:but|and|or|vs|to) ")
_WORTH_READING = re.compile(rf"capab|gpu|{_BRAND}|{_MODEL}|{_GEFORCE}")
_LONGEST_NAME = 7


def gpu_clues_in(text: str) -> Iterator[Clue]:
    if not _WORTH_READING.search(text):
        return
    if capability := "capab" in text and _CAPABILITY.search(text):
        if gpu := _known_gpu("".join(filter(None, capability.groups())).replace(", ", ".")):
            yield "gpu", gpu, Trust.REPORTED
        return
    if NOT_THIS_MACHINE.search(text):
        return
    trust = Trust.LISTED if _IN_LIST_OF_GPUS.search(text) else Trust.MENTIONED
    for clause in _CLAUSE_END.split(text):
        if gpu := _named_gpu(_branded_names(clause, text)):
            yield "gpu", gpu, trust
        elif is_prose(text) and (gpu := _named_gpu(_bare_names(clause, text))):
            yield "gpu", gpu, Trust.LOOSE


def _branded_names(clause: str, text: str) -> Iterator[str]:
    for found in _BRANDED.finditer(clause):
        yield found[1] or found[2]
    if re.search(r"gpu|nvidia|device", text):
        yield from _BARE_MODEL.findall(clause)
    yield from map(_geforce, _GEFORCE_NUMBER.findall(clause))


def _bare_names(clause: str, text: str) -> Iterator[str]:
    for name in _BARE_MODEL.findall(clause):
        if not _SHORT_MODEL.match(name) or _ABOUT_HARDWARE.search(text):
            yield name
    yield from map(_geforce, _NUMBER_IN_PROSE.findall(clause))


def _geforce(number: str) -> str:
    return f"{'gtx' if number.startswith('1') else 'rtx'} {number}"


def _named_gpu(names: Iterator[str]) -> str | None:
    """A name runs on into the sentence, so its longest beginning that is a product counts."""
    for name in names:
        words = name.split()[:_LONGEST_NAME]
        for count in range(len(words), 0, -1):
            if gpu := _product(" ".join(words[:count])):
                return gpu
    return None


@cache
def _product_spellings() -> set[str]:
    names: set[str] = set()
    for gpu in known_gpus():
        for product in describe(gpu).products:
            names.update(spellings(product))
    return names


@lru_cache(maxsize=1024)
def _product(name: str) -> str | None:
    # Refusing a name is slow, since parse_gpu then looks for one to suggest.
    return _known_gpu(name) if spellings(name)[0] in _product_spellings() else None


def _known_gpu(name: str) -> str | None:
    try:
        return parse_gpu(name)
    except BadInput:
        return None
