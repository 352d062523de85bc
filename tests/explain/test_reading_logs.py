import gzip
import html
import io
import json
import py_compile
import sys
import textwrap
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.logs import SITE, explained, first, traceback

from gpumatrix.advice.explain import lines
from gpumatrix.advice.explain.answer import explain
from gpumatrix.errors import BadInput

ERROR = "ImportError: cannot import name 'get_graph' from 'torch.fx' (/home/zoë/torch/fx/__init__.py)"
LOG = traceback(ERROR)
PREFIXES = [
    "2026-03-04T05:06:07.1234567Z ",
    "[2026-03-04 05:06:07,123] [ERROR] [launch.py:12:main] ",
    "2026-03-04 05:06:07,123 - trainer - INFO - ",
    "[rank12]: ",
    "[default3]:[rank3]: ",
    "[1,7]<stderr>:",
    "(EngineCore_0 pid=91) ERROR 03-04 05:06:07 [core.py:700] ",
    "Mar  4 05:06:07 box python[811]: ",
    "#14 3.217 ",
    "trainer-1  | ",
    "node07: ",
    "> ",
]


def wrapped(text, width):
    return [line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width)]


@given(st.sampled_from(PREFIXES), st.integers(25, 120), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_prefixes_wrapping_line_ends_and_colours_change_nothing(prefix, width, end, colour):
    red, plain = ("\x1b[1;31m", "\x1b[0m") if colour else ("", "")
    log = "".join(f"{red}{prefix}{plain}{line}{end}" for line in wrapped(LOG, width))
    assert first(log).message == first(LOG).message


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_code_pages(encoding):
    assert first(LOG.encode(encoding)).evidence == f"line 4: {ERROR}"


@pytest.mark.parametrize(
    "log",
    [
        "开始训练\n".encode("gbk") + LOG.encode(),
        ("starting\n" * 2000).encode() + LOG.encode("utf-16-le"),
        "".join(json.dumps({"log": f"{line}\n", "stream": "stderr"}) + "\n" for line in LOG.splitlines()),
        repr(LOG),
        html.escape(LOG),
        LOG.replace("'get_graph'", "\u2018get_graph\u2019").replace(" name", "\xa0name"),
        LOG.replace("name", "[0;31mname\\x1b[0m"),
        "".join(f"\u2502 {line:40} \u2502\n" for line in textwrap.wrap(ERROR, 40)),
        "x" * (lines.MAX_LINE - 30) + ERROR,
        "".join(f"\r{step}%|###" for step in range(100)) + ERROR + "\n",
    ],
    ids=[
        "gbk",
        "appended-utf-16",
        "json",
        "repr",
        "html",
        "typography",
        "spelt-colours",
        "box",
        "long",
        "bar",
    ],
)
def test_other_forms_of_one_log(log):
    assert first(log).message == first(LOG).message


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_numbered_as_in_an_editor(end):
    assert first(LOG.replace("\n", end)).evidence.startswith("line 4: ")


@pytest.mark.parametrize("size", [193, 256, 511, 777, 3001, 7000])
def test_the_answer_does_not_depend_on_where_blocks_end(size):
    filler = "".join(f"{'abcdefgh'[step % 8] * step} é\n" for step in range(120))
    log = filler + "libcusparse.so.12: undefined symbol:\n__nvJitLinkCreate_12_4\n" + filler + LOG + filler
    whole = explained(log)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", size)
        assert explained(log) == whole
    assert [finding.cause for finding in whole.findings] == ["library-mismatch", "version-conflict"]


@pytest.mark.parametrize(
    "listing",
    [
        f"File {SITE}/torch/cuda/__init__.py:221, in _lazy_init()\n"
        '    220     raise AssertionError("Torch not compiled with CUDA enabled")\n'
        "--> 221 torch._C._cuda_init()\n",
        f"\u2502 {SITE}/torch/cuda/__init__.py:221 in _lazy_init \u2502\n"
        '\u2502   220 \u2502   raise AssertionError("Torch not compiled with CUDA enabled") \u2502\n',
        '______ test_gpu ______\n        raise AssertionError("Torch not compiled with CUDA enabled")\nE   ',
    ],
    ids=["ipython", "rich", "pytest"],
)
def test_source_listed_around_a_failure_is_not_an_error(listing):
    findings = explained(listing + "RuntimeError: Found no NVIDIA driver on your system.").findings
    assert [finding.cause for finding in findings] == ["gpu-not-visible"]


def test_a_repeated_line_still_counts_when_its_number_matters():
    log = "".join(f"worker finished with exit code {code}\n" for code in [0] * 500 + [137])
    assert first(log).evidence == "line 501: worker finished with exit code 137"


def test_quotes_are_short_and_hold_no_password_or_escape():
    noise = "filler " * 300
    finding = first(f"{noise}https://me:hunter2@example.org/x \x1b]0;title\x07CUDA out of memory {noise}")
    assert "example.org/x CUDA out of memory" in finding.evidence
    assert "hunter2" not in finding.evidence
    assert len(finding.evidence) < 330


class Repeated(io.RawIOBase):
    def __init__(self, block, count):
        self.blocks = iter([block] * count + [LOG.encode()])

    def read(self, size):
        return next(self.blocks, b"")


@pytest.mark.parametrize("text", ["step 1 loss 0.25 " * 9 + "\n", "\u2588" * 50 + "\n", "z" * 50])
def test_memory_does_not_grow_with_the_log(text):
    block = (text * (lines.BLOCK_BYTES // len(text.encode()))).encode()
    explained(LOG)
    peaks = []
    for count in (3, 12):
        tracemalloc.start()
        assert explain(Repeated(block, count)).findings[0].cause == "version-conflict"
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] * 1.3


@given(st.binary(max_size=300).map(lambda raw: b" " + raw) | st.text(max_size=300))
def test_any_input_has_a_finding_or_is_refused_as_binary(log):
    try:
        assert explained(log).findings
    except BadInput as refusal:
        assert "binary data" in str(refusal)
        assert any(byte < 32 for byte in (log if isinstance(log, bytes) else log.encode()))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("hole", [1, 3001, lines.BLOCK_BYTES - 2, 3 * lines.BLOCK_BYTES + 7])
def test_a_log_that_begins_with_nuls_is_read(cli, tmp_path, hole, encoding):
    (tmp_path / "log").write_bytes(bytes(hole) + LOG.encode(encoding))
    assert cli("explain", tmp_path / "log", "--json").json["findings"][0]["evidence"] == f"line 4: {ERROR}"


@pytest.mark.parametrize(
    "start",
    [
        b"starting\n" + bytes(3000),
        b"1/9 [=>..]" + b"\b" * 80 + b"\n",
        b"\x02\0\0\0\0\0\0\x31starting\n" * 9,
        b"starting\n" * 500 + "\u2588\u258f 4%\n".encode()[1:],
    ],
    ids=["hole", "backspaces", "docker-headers", "torn-character"],
)
def test_damage_before_the_error_changes_nothing(start):
    assert first(start + LOG.encode()).evidence.endswith(ERROR)


@pytest.mark.parametrize("kind", ["program", "bytecode"])
def test_binary_data_is_refused_and_not_diagnosed(cli, tmp_path, kind):
    path = sys.executable if kind == "program" else py_compile.compile(lines.__file__, tmp_path / "x.pyc")
    answer = cli("explain", path)
    assert (answer.code, answer.stdout) == (2, "")
    assert "This is not a log" in answer.stderr


def test_a_packed_log_is_refused_with_the_reason():
    with pytest.raises(BadInput, match="gzip"):
        explained(gzip.compress(LOG.encode()))


FLOOD = [f"ValueError: sample {number} is empty" for number in range(3000)]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("RuntimeError: CUDA error: no kernel image is available", "arch-not-built"),
        ("CUDA error 35", "driver-too-old"),
    ],
)
def test_a_new_error_is_found_in_a_flood_of_others(error, cause):
    finding = first("\n".join([*FLOOD, "CUDA error 1", *FLOOD, error, *FLOOD]))
    assert (finding.cause, finding.evidence.partition(":")[0]) == (cause, "line 6002")


def test_frames_that_a_flood_repeats_still_say_who_asked():
    frame = '  File "/env/site-packages/asker/core.py", line 3, in load'
    repeated = [frame, "ValueError: sample is empty"] * 2000
    log = "\n".join([*repeated, frame, "OSError: libcublas.so.12: cannot open shared object file", *repeated])
    assert "asker needs libcublas.so.12" in first(log).message


def test_a_message_that_was_cut_before_its_last_quote():
    assert first("AttributeError: module 'faiss' has no attribute 'StandardGpuResources").cause == "cpu-build"
