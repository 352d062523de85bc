"""Finds the signatures in a log, keeping only the first few lines for each."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from gpumatrix.advice.explain.lines import LogLine
from gpumatrix.advice.explain.phrases import Phrase, PhraseIndex, squash
from gpumatrix.advice.explain.signatures import (
    Breadth,
    CompiledSignature,
    load_signatures,
    parse_phrase,
)
from gpumatrix.formatting import without_credentials

# In squashed characters.
_NEAR = 1500
_CLOSE = 120
_SAME_MESSAGE = 500
_MARGIN = 3000  # kept on both sides of a block's edge; more than any phrase and its surroundings

_EXCERPT_LINES = 3
_MAX_QUOTES = 3
_LINES_BEFORE = 60
_LINES_AFTER = 30
_QUOTE_LENGTH = 300
_WARNED = re.compile(
    r"Warning\b|\b(?:WARN|WARNING|INFO|DEBUG)\b|\b[Ww]arning ?:|\[W[:\d ]|(?:^|: )[WI] \w+/|^[WI]\d{4} "
)
_FAILED = re.compile(r"^[\w.]{0,100}(?:Error|Exception):|NCCL WARN")
_MESSAGE_FOLLOWS = re.compile(r"^[\w.]{0,100}(?:Error|Exception):$")
_COMPLAINS = re.compile(
    r"n't|\b(?:no|not|cannot|unable|only|too|out of|please"
    r"|missing|mismatch|unsupported|incompatible|insufficient)\b",
    re.IGNORECASE,
)
# Source lines that name an exception's class without raising it.
_NAMES_ONLY = re.compile(r"(?:from [\w.]+ import [\w, (]+|except [\w., ()]+:)$")
_REPORTS_ERROR = re.compile(
    r"(?:Error|Exception)\b|\berror ?[:(]|\b(?:ERROR|CRITICAL|(?i:fatal|failed|failure))\b"
    r"|^(?:Could not|Cannot|Unable to)|what\(\):|\[E\]|\b(?:UNIMPLEMENTED|FAILED_PRECONDITION|panicked)\b"
)


@dataclass
class SignatureMatch:
    """The places at which one signature matched in one log."""

    rule: CompiledSignature
    warned: bool  # it was printed as a warning, so the program went on
    position: int  # of its first line, in reading order
    last_position: int
    length: int  # of the match; the longer of two on a line is the more exact
    line: str  # the first that matched, and the lines around it
    before: tuple[str, ...]
    after: tuple[str, ...]
    quotes: dict[str, int] = field(default_factory=dict)  # text -> line number


class _Hit(NamedTuple):
    rule: CompiledSignature
    start: int
    end: int
    first: int  # lines, as indexes into the window
    last: int


@cache
def _index() -> PhraseIndex[CompiledSignature]:
    return PhraseIndex((phrase, rule) for rule in load_signatures() for phrase in rule.match)


class Scanner:
    def __init__(self) -> None:
        self._matches: dict[tuple[str, bool], SignatureMatch] = {}
        self._window: list[LogLine] = []
        self._done = 0  # lines at the window's start that are only there as surroundings
        self._dropped = 0
        self._is_excerpt = False

    def feed(self, lines: list[LogLine]) -> None:
        self._window += lines
        self._scan(_MARGIN)

    def finish(self) -> list[SignatureMatch]:
        # Whoever gives only a line or two has picked out the message that went wrong.
        self._is_excerpt = not self._dropped and len(self._window) <= _EXCERPT_LINES
        self._scan(0)
        return list(self._matches.values())

    def _scan(self, margin: int) -> None:
        squashed = squash("\n".join(line.text for line in self._window)).split(b"\n")
        # Lines that squash to nothing would let the window grow without limit.
        self._window = [line for line, kept in zip(self._window, squashed, strict=False) if kept]
        starts = [0, *accumulate(len(line) for line in squashed if line)]
        text = b"".join(squashed)
        limit = max(self._done, bisect_right(starts, len(text) - margin) - 1)
        hits = self._hits(text, starts)
        on_line: dict[int, list[_Hit]] = {}
        for hit in hits:
            for index in range(hit.first, hit.last + 1):
                on_line.setdefault(index, []).append(hit)
        for hit in hits:
            if self._done <= hit.first < limit and not _is_hidden(hit, on_line[hit.first]):
                self._record(hit, text, starts)
        cut = max(0, bisect_right(starts, starts[limit] - _MARGIN) - 1)
        del self._window[:cut]
        self._done = limit - cut
        self._dropped += cut

    def _hits(self, text: bytes, starts: list[int]) -> list[_Hit]:
        hits = []
        tried = set()
        for phrase, rule, start, end in _index().find(text):
            first, last = bisect_right(starts, start) - 1, bisect_right(starts, end - 1) - 1
            if (
                (phrase.starts_line and start != starts[first])
                or (phrase.ends_line and end != starts[last + 1])
                or (rule.signature.breadth >= Breadth.WORDING and first != last)
                or (rule, first) in tried
            ):
                continue
            tried.add((rule, first))
            hit = _Hit(rule, start, end, first, last)
            if self._context_fits(hit, text, starts):
                hits.append(hit)
        return hits

    def _context_fits(self, hit: _Hit, text: bytes, starts: list[int]) -> bool:
        """Whether the hit's surroundings are as its signature asks."""
        signature, line = hit.rule.signature, self._window[hit.first]
        if signature.raised_in and line.origin not in signature.raised_in:
            return False
        if hit.first == hit.last and _NAMES_ONLY.match(line.text):
            return False
        if signature.breadth is Breadth.WORDING and not self._reports_error(hit.first):
            return False
        if signature.breadth >= Breadth.WORDING:
            close = starts[hit.first], starts[hit.first + 1]
        else:
            close = max(0, hit.start - _CLOSE), hit.end + _CLOSE
        if hit.rule.above:
            source = starts[self._source_line(hit.first)], starts[hit.first]
            if not any(_occurs(phrase, text, *source) for phrase in hit.rule.above):
                return False
            close = source[0], close[1]
        if any(phrase.regex.search(text, *close) for phrase in hit.rule.unless):
            return False
        near = max(0, hit.start - _NEAR), hit.end + _NEAR
        return not hit.rule.near or any(phrase.regex.search(text, *near) for phrase in hit.rule.near)

    def _source_line(self, index: int) -> int:
        """The index of the source line above, skipping the ^^^ with which Python underlines it."""
        underlined = index > 1 and not self._window[index - 1].text.strip("^~ ")
        return max(0, index - 1 - underlined)

    def _reports_error(self, index: int) -> bool:
        line = self._window[index]
        begun_above = index > 0 and _MESSAGE_FOLLOWS.search(self._window[index - 1].text)
        picked_out = self._is_excerpt and _COMPLAINS.search(line.text)
        return bool(picked_out or begun_above or _REPORTS_ERROR.search(line.prefix + line.text))

    def _texts(self, start: int, end: int) -> tuple[str, ...]:
        return tuple(line.text for line in self._window[start:end])

    def _record(self, hit: _Hit, text: bytes, starts: list[int]) -> None:
        line = self._window[hit.first]
        after = max(starts[hit.first], hit.start - _CLOSE), hit.end + _CLOSE
        # A host reports the plug-in that it skipped on a line of its own, after a long path.
        next_line = starts[hit.last + 1], starts[min(hit.last + 2, len(starts) - 1)]
        warned = (
            _is_warning(line)
            or _occurs(parse_phrase("{@went_on}"), text, *after)
            or _occurs(parse_phrase("{@plug_in_skipped}"), text, *next_line)
        )
        if warned and hit.rule.signature.breadth is Breadth.WORDING and not self._is_excerpt:
            return
        match = self._matches.get((hit.rule.name, warned))
        position = self._dropped + hit.first
        lines = " ".join(line.text for line in self._window[hit.first : hit.last + 1])
        if match is None:
            match = SignatureMatch(hit.rule, warned, position, position, hit.end - hit.start, "", (), ())
            self._matches[hit.rule.name, warned] = match
        # Among errors that no signature knows, the last one is what ended the program.
        if not match.line or hit.rule.signature.breadth is Breadth.ANY_ERROR:
            match.line = lines
            match.before = self._texts(max(0, hit.first - _LINES_BEFORE), hit.first)
            match.after = self._texts(hit.last + 1, hit.last + 1 + _LINES_AFTER)
        match.last_position = position
        if len(match.quotes) < _MAX_QUOTES:
            match.quotes.setdefault(_excerpt(lines, hit.start - starts[hit.first]), line.number)


def _occurs(phrase: Phrase, text: bytes, start: int, end: int) -> bool:
    if phrase.starts_line:
        return phrase.regex.match(text, start, end) is not None
    return phrase.regex.search(text, start, end) is not None


def _is_warning(line: LogLine) -> bool:
    if _FAILED.search(line.text):
        # Launchers pass on all that their children print as INFO.
        return bool(_WARNED.search(line.prefix.replace("INFO", "")))
    return bool(_WARNED.search(line.prefix + line.text[:_QUOTE_LENGTH]))


def _is_hidden(hit: _Hit, neighbours: list[_Hit]) -> bool:
    """Whether a narrower signature matched the same message."""
    for other in neighbours:
        signature = other.rule.signature
        is_narrower = signature.breadth < hit.rule.signature.breadth
        if is_narrower and not signature.depends_on_gpu and abs(other.start - hit.start) < _SAME_MESSAGE:
            return True
    return False


def _excerpt(text: str, squashed_offset: int) -> str:
    """The line, or the part of a long one in which the match begins."""
    text = " ".join(text.split())
    if len(text) <= _QUOTE_LENGTH:
        return without_credentials(text)
    at = bisect_right(range(len(text)), squashed_offset, key=lambda end: len(squash(text[:end])))
    # Cutting first could separate a password from the scheme that marks it.
    at = len(without_credentials(text[:at]))
    text = without_credentials(text)
    start = max(0, min(at - _QUOTE_LENGTH // 3, len(text) - _QUOTE_LENGTH))
    end = start + _QUOTE_LENGTH
    excerpt = text[start:end]
    if start > 0:
        excerpt = "..." + excerpt
    if end < len(text):
        excerpt += "..."
    return excerpt
