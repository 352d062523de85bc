"""What the sizes in an out-of-memory error say about its cure."""

import re

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.model.families import TORCH
from gpumatrix.verdicts.versions import within

_SIZE = r"(\d{1,12}(?:\.\d{1,3})?) ?(bytes|[KMGT]iB)"
_REQUESTED = re.compile(rf"Tried to allocate {_SIZE}")
# Of each pair, torch has printed the first wording since 2.1, and the second before.
_TOTAL = re.compile(rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity")
_FREE = re.compile(rf"of which {_SIZE} is free|{_SIZE} free;")
_ALLOCATED = re.compile(rf"{_SIZE} is allocated by PyTorch|{_SIZE} already allocated")
_UNUSED = re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated")
_RESERVED = re.compile(rf"{_SIZE} reserved in total")
# Up to 1.3, torch gave the part of its cache that is not in use.
_CACHED = re.compile(rf"{_SIZE} cached")
_NAMES_SETTINGS = re.compile(r"max_split_size_mb|ALLOC_CONF|but unallocated|OutOfMemoryError")
_NEEDED_BY_XLA = re.compile(rf"total allocation: +{_SIZE}")
_ONE_ALLOCATION = re.compile(rf"(?:tried to|trying to|Unable to) allocate {_SIZE}")
_FREE_FOR_VLLM = re.compile(r"Free memory on device (?:\S+ )?\((\d{1,4}\.\d+)/([1-9]\d{0,3}\.\d+) GiB")
_TOKENS_THAT_FIT = re.compile(r"(?:stored in KV cache \(|estimated maximum model length is )(\d{1,9})")
_LOOK_FOR_OTHERS = " nvidia-smi shows what other processes hold."
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1, "TiB": 2**10}
# A desktop and CUDA's own context take up to about this many GiB.
_USUAL_OVERHEAD = 2
# With this many GiB to spare, rounding and fragmentation do not explain a failure.
_CLEARLY_FREE = 1
# A single array of more GiB than this is worth pointing out, whatever the machine.
_LARGE = 16
# From these shares of the GPU on, what others hold and what torch has cut up are worth the first step.
_MUCH_ELSEWHERE = 1 / 4
_MUCH_IN_PIECES = 1 / 8


def with_sizes(advice: Advice, message: str, failure: Failure) -> Advice:
    """Puts what the sizes show before the general advice. `message` is the signature's."""
    if not all(frame.path.isascii() for frame in failure.frames):
        # Such a path is often the first thing that gets the blame.
        advice = advice._replace(message=f"{advice.message or message} Nor are the folder names.")
    if lead := _though_free(failure.message):
        advice = advice._replace(message="An allocation on the GPU failed, although the GPU had room for it.")
    lead = lead or _in_torch(failure) or _in_xla(failure) or _in_vllm(failure) or _one_allocation(failure)
    if not lead:
        return advice
    # The sizes have answered whether other processes matter.
    return advice._replace(fix=f"{lead} {advice.fix.removesuffix(_LOOK_FOR_OTHERS)}")


def _gib(regex: re.Pattern[str], text: str) -> float | None:
    match = regex.search(text)
    if match is None:
        return None
    number, unit = filter(None, match.groups())
    return float(number) * _GIB[unit]


def _in_torch(failure: Failure) -> str:
    text = failure.message
    requested, total = _gib(_REQUESTED, text), _gib(_TOTAL, text)
    if not (requested and total):
        return ""
    if requested > total:
        return (
            f"One tensor of {requested:.1f} GiB is larger than the whole GPU, {total:.1f} GiB, so freeing "
            "memory cannot help: shrink the input, or look for a wrong shape at that line."
        )
    free, allocated = _gib(_FREE, text), _gib(_ALLOCATED, text)
    if free is None or allocated is None:
        return ""
    reserved = _gib(_RESERVED, text) or allocated + (_gib(_UNUSED, text) or _gib(_CACHED, text) or 0)
    elsewhere = total - free - reserved
    # A message that was cut short may not say what torch has reserved.
    is_whole = any(regex.search(text) for regex in (_RESERVED, _UNUSED, _CACHED))
    if is_whole and elsewhere > max(_USUAL_OVERHEAD, total * _MUCH_ELSEWHERE, requested - free):
        return (
            f"{elsewhere:.1f} of the GPU's {total:.1f} GiB are held outside this process's torch, by other "
            "processes or by a library such as TensorFlow in this one. First choose a free GPU with "
            "CUDA_VISIBLE_DEVICES, or end your other processes that nvidia-smi lists."
        )
    would_fit = allocated + requested < total
    is_fragmented = reserved - allocated > max(requested, total * _MUCH_IN_PIECES)
    if would_fit and is_fragmented and _has_allocator_settings(failure):
        # Expandable segments came with the newer wording, and Windows does not have them.
        can_expand = _UNUSED.search(text) and not failure.on_windows
        setting = "expandable_segments:True" if can_expand else "max_split_size_mb:128"
        return (
            f"torch holds {reserved - allocated:.1f} GiB in pieces too small to use, so first set "
            f"PYTORCH_CUDA_ALLOC_CONF={setting}."
        )
    return ""


def _though_free(text: str) -> str:
    requested, free = _gib(_REQUESTED, text), _gib(_FREE, text)
    if not (requested and free) or free <= requested + _CLEARLY_FREE:
        return ""
    lead = f"{free:.1f} GiB were free, more than was asked for"
    if "allowed" in text:
        return f"{lead}, but the program limits itself: raise its set_per_process_memory_fraction."
    return (
        f"{lead}. If the program limits its share of the GPU (set_per_process_memory_fraction, or a setting "
        "of its own), raise that. On Windows and in WSL, it often means that main memory ran out: use fewer "
        "data loader workers, and enlarge the paging file."
    )


def _has_allocator_settings(failure: Failure) -> bool:
    """They came with torch 1.10, whose message names them."""
    version = failure.installed(TORCH)
    return bool(_NAMES_SETTINGS.search(failure.message)) or within(version, ">=1.10")


def _in_xla(failure: Failure) -> str:
    needed = _gib(_NEEDED_BY_XLA, failure.surroundings)
    if not needed:
        return ""
    return (
        f"This computation needs {needed:.1f} GiB at once. If the GPU has less, use a larger one, or let it "
        "spill into main memory with TF_FORCE_UNIFIED_MEMORY=1 and XLA_PYTHON_CLIENT_MEM_FRACTION=4."
    )


def _in_vllm(failure: Failure) -> str:
    if tokens := _TOKENS_THAT_FIT.search(failure.message):
        return f"`--max-model-len {tokens[1]}` fits as it is."
    if sizes := _FREE_FOR_VLLM.search(failure.message):
        percent = int(100 * float(sizes[1]) / float(sizes[2]))
        return f"Only {percent}% of the GPU is free."
    return ""


def _one_allocation(failure: Failure) -> str:
    requested = _gib(_ONE_ALLOCATION, failure.line)
    # In ColabFold the size follows from the sequence, and no shape is wrong.
    if not requested or requested < _LARGE or "Not Enough GPU memory?" in failure.line:
        return ""
    return (
        f"One array alone needs {requested:,.0f} GiB. If that is more than you meant, check the shapes at "
        "that line; otherwise work on the input in pieces."
    )
