"""Small helpers for reading a message and for joining the parts of a fix."""

import re
from collections.abc import Iterable


def first_match(regexes: Iterable[re.Pattern[str]], text: str) -> re.Match[str] | None:
    for regex in regexes:
        if match := regex.search(text):
            return match
    return None


def dotted(match: re.Match[str]) -> str:
    """Joins the groups that took part in the match, such as a version's major and minor."""
    return ".".join(group for group in match.groups() if group)


def as_sentence(words: str) -> str:
    return words[0].upper() + words[1:]


def as_clause(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
