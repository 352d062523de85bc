"""Version specifiers as a log quotes them, where they may be cut short or malformed."""

from packaging.specifiers import InvalidSpecifier, SpecifierSet

# A regular expression for one comparison, such as `>=2.1` or `==1.26.*`.
CLAUSE = r"(?:[<>]=?|[=!~]=) ?\d[\d.]*(?:\*|(?:post|rc|dev)\d+)?"


def is_specifier(releases: str) -> bool:
    try:
        SpecifierSet(releases)
    except InvalidSpecifier:
        return False
    return True
