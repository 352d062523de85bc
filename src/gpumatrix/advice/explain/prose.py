"""What people write around a log: their shorthand, and whether they speak of this machine at all."""

import re
import unicodedata

# These words speak of what is wanted, or of another machine or time.
_ELSEWHERE = (
    r"requir|need|(?<!not_)support|minimum|at least|recommend|\b(?:tested|trained"
    r"|should|must|try|works|worked)\b"
    r"|such as|e\.g\.|or (?:later|newer|higher|above|older|earlier|lower)|previously|used to work"
)
# A version that is wanted, offered or gone is not one that is installed.
NOT_INSTALLED = re.compile(
    rf"{_ELSEWHERE}|collecting|download|cached|install|depends|requested|with cuda \d{{3}}"
    r"|(?:compiled|built|saved|created|exported|generated|made) (?:w|for|against|using|by|on)"
    r"|matching|since|(?:up|down)grad|revert|deprecat|remov|compatible|\bin (?:py)?torch|in numpy"
    r"|because|^- \w+==|please|expected|\[conda\]|(?:before|after|from|starting|than|until) "
    r"|\.whl|is available|available version|latest|only has|distribution `|\(you have|with cuda none"
)
# Messages also name the GPUs that a kernel would need.
NOT_THIS_MACHINE = re.compile(rf"{_ELSEWHERE}|only")

# A program's messages name versions for many reasons, so loose forms count only in what a person wrote.
_FROM_A_PROGRAM = re.compile(
    r"error(?! (?:with|on|when|using) )|exception|warn|fail|fatal|\binfo\b|\bto use (?!my)|file \""
    r"|not found|\.(?:py|cc|cpp|cu|so)\b"
)
_LONGEST_PROSE = 200
_CHINESE = {"\u663e\u5361": " gpu ", "\u9a71\u52a8": " driver ", "\u7248\u672c": " version "}
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")
_SHORTHAND = [
    # Issue forms put their fields in bold, and give hints in brackets.
    (r"\*\*| \((?:e\.g\.|use command|if compiling)[^)]{0,60}\)", ""),
    # As people use them here, these words do not speak of a wish or come from a program.
    (r"\bi(?:'ve| have)? (?:just )?(?:installed|only have|need to|try to)|\bafter (?:up|down)grading to", ""),
    (r"(?<=\d) (?:is )?installed\b|nvidia-smi works|works on (?:the )?cpu|cpu works", ""),
    (r"\b(?:following|this|same) error\b", ""),
    # These are other ways to give a name and a version.
    (r"(?<=torch) is (?=\d)", " "),
    (r"\bwin ?server", "windows "),
    (r"\bcuda/cudnn version:? ?(\d[\d.]*) ?/ ?(\d)", r"cuda \1, cudnn \2"),
    (r"^cudatoolkit {2,}|^from nvidia/cuda:", "cuda "),
    (r"^cudnn {2,}(\S+) .*", r"cudnn \1"),
    (r"\btf(?= ?(?:version:? ?)?[12]\.\d)", "tensorflow"),
    (r"(?<![\w./\\-])py ?(?=[23]\.\d\d?(?![\w.]))", "python "),
    (r"(?<![\w./\\-])((?:py)?torch|tensorflow)(?=\d\.\d)", r"\1 "),
    (r"(?<=__version__) ?==? ?['\"]?", ": "),
    # conda and the images give torch's CUDA in their own ways.
    (r"\b(pytorch[ :]+\d[\d.]+)(?: +py[\d.]+_|-)cuda(\d\d?)\.(\d)\S*", r"\1+cu\2\3"),
    (r"\b(pytorch +\d[\d.]+) +py[\d.]+_cpu_\S*", r"\1+cpu"),
    (r"\bnvidia-driver-(?=\d{3}\b)|^nvidia(?:-smi)? (?=\d{3}\.\d+(?:\.\d+)?$)", "driver "),
]
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _SHORTHAND]
# Every pattern above needs one of these words, and plain words are much faster to look for.
_WORTH_REWRITING = re.compile(
    r"\*\*| \(|install|only have|need to|try to|grading to|works|error|torch|server|cud|tf|py|tensorflow"
    r"|__version__|nvidia"
)


def spelt_out(line: str) -> str:
    """The line in lower-case ASCII, with shorthand in the forms that tools print."""
    if not line.isascii():
        line = unicodedata.normalize("NFKC", line).replace("\u00d7", "x")
        for word, english in _CHINESE.items():
            line = line.replace(word, english)
        line = " ".join(_NOT_ASCII.sub(" ", line).split())
    text = line.lower()
    if _WORTH_REWRITING.search(text):
        for pattern, replacement in _REWRITES:
            text = pattern.sub(replacement, text)
    return text


def is_prose(text: str) -> bool:
    """Whether a person may have written this line."""
    return len(text) <= _LONGEST_PROSE and not _FROM_A_PROGRAM.search(text)
