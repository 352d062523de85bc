import subprocess
import sys
from pathlib import Path

import pytest

from gpumatrix.advice.check import Question
from gpumatrix.advice.check import check as answer_to
from gpumatrix.catalog.store import load_catalog
from gpumatrix.files import to_json
from gpumatrix.model.table import Cell, Table
from gpumatrix.model.target import Target
from gpumatrix.model.verdict import DriverRange, Status

CATALOG = load_catalog()


def causes(answer, severity="error"):
    return [finding["cause"] for finding in answer["findings"] if finding["severity"] == severity]


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        ("RTX 4090", "torch==1.13.1"),
        ("RTX 4090", "--driver 535.104.05 torch==2.8.0 torchvision==0.23.0 torchaudio==2.8.0"),
        ("GTX 1080 Ti", "--driver 581.57 --platform windows torch==2.8.0+cu128"),
        ("V100", "torch==2.11.0+cu126"),
        ("RTX 3090", "torch==2.0.1+cu118 torchvision==0.15.2 torchaudio==2.0.2 xformers==0.0.22"),
        ("RTX 3090", "torch==1.7.1+cu110 torchvision==0.8.2+cu110 torchaudio==0.7.2"),
        ("RTX 5090", "--platform windows torch==2.8.0+cu128 onnxruntime-gpu==1.22.0"),
        ("RTX 5090", "--driver 570.86.10 torch==2.7.1+cu128 onnxruntime-gpu==1.22.0"),
        ("P100", "--python 3.7 torch==1.7.0+cu101 deepspeed==0.4.5 triton==0.4.2"),
        ("A100", "torch==2.6.0 flash-attn==2.7.4.post1 bitsandbytes==0.45.5 numpy==2.2.6"),
        ("GB10", "--platform linux-aarch64 torch==2.9.1+cu130"),
        ("GTX 1080 Ti", "onnxruntime-gpu==1.23.2"),
        ("cpu", "torch==2.8.0+cpu onnxruntime==1.23.2"),
    ],
)
def test_stacks_that_work_are_accepted(ask, gpu, words):
    answer = ask(gpu, words)
    assert (answer["status"], answer["suggestion"]) == ("expected", None)


@pytest.mark.parametrize(
    ("gpu", "options", "pins", "cause", "suggested"),
    [
        ("GTX 1070", "", "torch==2.8.0", "arch-not-built", "torch==2.8.0+cu126"),
        ("A10", "", "torch==1.11.0 torchvision==0.12.0", "arch-not-built", None),
        ("RTX 5080", "--python 3.12", "torch==2.5.1", "arch-not-built", "torch==2.7.1+cu128"),
        ("L4", "--driver 550.54.15", "torch==2.12.1", "driver-too-old", "torch==2.12.1+cu126"),
        ("V100", "--driver 470.82.01", "triton==2.3.0", "driver-too-old", "triton==2.1.0"),
        (
            "A100",
            "",
            "torch==2.5.1 torchvision==0.19.1",
            "version-conflict",
            "torch==2.5.1 torchvision==0.20.1",
        ),
        ("A100", "", "torch==2.5.1 deepspeed==0.13.5", "version-conflict", "torch==2.5.1 deepspeed==0.15.4"),
        ("A100", "", "torch==2.1.2 numpy==2.0.2", "abi-mismatch", "torch==2.1.2 numpy==1.26.4"),
        ("A100", "", "torch==2.6.0 flash-attn==2.8.1", "abi-mismatch", None),
        ("A100", "", "torch==2.4.1+cu118 torchaudio==2.4.1+cu121", "library-mismatch", None),
        ("A100", "", "torch==2.14.1 onnxruntime-gpu==1.23.2", "library-mismatch", None),
        ("A100", "", "onnxruntime==1.22.0 onnxruntime-gpu==1.22.0", "library-mismatch", None),
        ("A100", "", "onnxruntime==1.22.0", "cpu-build", None),
        ("A100", "", "torch==2.5.1+cpu", "cpu-build", "torch==2.5.1"),
        ("A100", "", "torch==2.5.1+rocm6.2", "cpu-build", "torch==2.5.1"),
        ("A100", "", "torch==2.8.0+cu118", "no-such-build", "torch==2.8.0"),
        ("A100", "--python 3.13", "torch==2.3.1", "no-such-build", "torch==2.5.1"),
        ("RTX 3060", "--platform windows", "torch==2.8.0", "cpu-build", "torch==2.8.0+cu128"),
        ("GB10", "--platform aarch64", "torch==2.9.1", "cpu-build", "torch==2.9.1+cu130"),
        ("A100", "", "torch==2.4.1+cu118 onnxruntime-gpu==1.18.1", "library-mismatch", None),
        ("A100", "--python 3.9", "torch==2.8.0 numpy==2.3.2", "no-such-build", "torch==2.8.0 numpy==2.0.2"),
        (
            "RTX 5070",
            "--platform windows",
            "onnxruntime-gpu==1.23.0",
            "arch-not-built",
            "onnxruntime-gpu==1.27.0",
        ),
        (
            "V100",
            "",
            "torch==2.14.1 torchvision==0.29.2",
            "arch-not-built",
            "torch==2.14.1+cu126 torchvision==0.29.1+cu126",
        ),
        ("P100", "", "onnxruntime-gpu==1.22.0 nvidia-cudnn-cu12==9.12.0.46", "arch-not-built", None),
        ("B200", "", "onnxruntime-gpu==1.32.0", "arch-not-built", None),
        ("T4", "", "torch==2.8.0 flash-attn==2.8.3", "arch-too-old", "torch==2.8.0"),
        ("P40", "", "torch==2.10.0.dev20251001+cu130", "arch-not-built", "torch==2.10.0+cu126"),
    ],
)
def test_a_rejection_has_its_cause_and_a_suggestion_that_passes(ask, gpu, options, pins, cause, suggested):
    answer = ask(gpu, f"{options} {pins}")
    assert (answer["status"], answer["findings"][0]["cause"]) == ("incompatible", cause)
    pins = " ".join(answer["suggestion"]["pins"])
    assert answer["suggestion"]["command"].endswith(pins)
    assert pins == (suggested or pins)
    assert ask(gpu, f"{options} {pins}")["status"] == "expected"


def test_the_driver_changes_only_where_nothing_else_helps(ask):
    suggestion = ask("RTX 5090", "--driver 550.54.15 torch==2.8.0")["suggestion"]
    assert (suggestion["pins"], suggestion["needs_other_driver"]) == (["torch==2.8.0"], True)
    assert suggestion["drivers"] == {"floor": "570"}


def test_an_old_suggestion_brings_numpy_1(ask):
    assert ask("H100", "--python 3.10 torch==1.13.1")["suggestion"]["pins"] == [
        "torch==2.0.1+cu118",
        "numpy==1.26.4",
    ]


def test_the_command_removes_what_is_in_the_way(ask):
    command = ask("T4", "torch==2.8.0 onnxruntime==1.23.2 onnxruntime-gpu==1.23.2")["suggestion"]["command"]
    assert command == (
        "pip uninstall -y onnxruntime onnxruntime-gpu && pip install torch==2.8.0 onnxruntime-gpu==1.23.2"
    )


def test_another_build_of_the_same_release_is_removed_first(ask):
    command = ask("L4", "torch==2.5.1+cpu")["suggestion"]["command"]
    assert command == "pip uninstall -y torch && pip install torch==2.5.1"


@pytest.mark.parametrize(
    ("gpu", "words", "cause"),
    [
        ("P100", "onnxruntime-gpu[cuda,cudnn]==1.22.0", "arch-not-built"),
        ("L4", "torch==2.8.0 onnxruntime==1.23.2", "cpu-build"),
        ("L4", "--platform windows torch==2.8.0+cu128 torchvision==0.23.0", "cpu-build"),
    ],
)
def test_what_is_doubtful_is_a_warning(ask, gpu, words, cause):
    answer = ask(gpu, words)
    assert (answer["status"], causes(answer, "warning")) == ("expected", [cause])


def test_onnx_runtime_for_windows_has_its_own_archs(ask):
    assert ask("V100", "onnxruntime-gpu==1.22.0")["status"] == "expected"
    answer = ask("V100", "--platform windows onnxruntime-gpu==1.22.0")
    assert "providers_cuda.dll holds sm_52, sm_61, sm_75" in answer["findings"][0]["evidence"]
    assert answer["suggestion"]["pins"] == ["onnxruntime-gpu==1.20.2"]


def test_no_pins_recommends_the_newest_that_fits(ask):
    assert ask("H100")["suggestion"]["pins"] == [f"torch=={CATALOG.versions('torch')[-1]}"]
    assert ask("V100")["suggestion"]["pins"] == ["torch==2.14.1+cu126"]
    assert ask("K80")["suggestion"]["pins"] == ["torch==2.3.1+cu118"]  # the last whose cuDNN has Kepler


def test_a_triton_limit_is_a_warning_unless_triton_was_asked_about(ask):
    for words in ("torch==2.4.1", "torch==2.4.1 triton==3.0.0 nvidia-cublas-cu12==12.1.3.1"):
        answer = ask("GTX 1080", words)
        assert (answer["status"], causes(answer, "warning")) == ("expected", ["arch-too-old"])
    assert causes(ask("GTX 1080", "torch==2.4.1 triton==3.0.0")) == ["arch-too-old"]


def test_sparse_attention_counts_only_beside_an_old_triton(ask):
    assert ask("A100", "torch==2.4.1 triton==3.0.0 deepspeed==0.15.4")["status"] == "expected"
    assert causes(ask("V100", "torch==1.7.1 triton==1.0.0 deepspeed==0.4.5")) == ["version-conflict"]
    assert causes(ask("V100", "--driver 535 torch==1.13.1 triton==1.0.0 deepspeed==0.9.5")) == [
        "driver-too-new"
    ]


@pytest.mark.parametrize(
    "words",
    [
        "torch==9.1.0",
        "torch==2.9.0.dev20250801+cu128",
        "torch@file:///build/torch",
        "tensorflow==2.99.0",
        "--platform aarch64 onnxruntime-gpu==1.23.2",
    ],
)
def test_what_is_not_known_is_unknown(ask, words):
    answer = ask("A100", words)
    assert (answer["status"], answer["suggestion"]) == ("unknown", None)


def test_pins_that_were_not_judged_are_named(ask):
    answer = ask("A100", "torch==2.8.0 transformers==4.57.1 requests")
    assert (answer["status"], answer["unjudged"]) == ("expected", ["transformers==4.57.1", "requests"])


def test_ranges_are_judged_as_an_installer_would_choose(ask):
    assert ask("A100", "torch>=2.1,<2.5 torchvision")["judged"] == {"torch": "2.4.1", "torchvision": "0.19.1"}
    assert ask("A100", "torch torchvision==0.16.2")["judged"]["torch"] == "2.1.2"
    assert ask("A100", "--python 3.8 torch")["judged"] == {"torch": "2.4.1"}
    assert causes(ask("RTX 5090", "torchvision==0.16.2"))[0] == "arch-not-built"


@pytest.mark.parametrize(
    ("text", "torch", "status"),
    [
        ("--index-url https://wheels.example/cu126\ntorch==2.8.0", "2.8.0+cu126", "expected"),
        ("--index-url https://wheels.example/cu118\ntorch", "2.7.1+cu118", "expected"),
        ("--index-url https://wheels.example/cu118\ntorch==2.8.0", "2.8.0+cu118", "incompatible"),
        ("--extra-index-url https://wheels.example/cu118\ntorch==2.8.0", "2.8.0", "incompatible"),
        ("--index-url https://wheels.example/nightly/cu126\ntorch", None, "unknown"),
    ],
)
def test_an_index_in_the_file_selects_the_build(ask, tmp_path, text, torch, status):
    (tmp_path / "r.txt").write_text(text, encoding="utf-16")
    answer = ask("GTX 1060", "-r r.txt")
    assert (answer["judged"].get("torch"), answer["status"]) == (torch, status)


def test_a_blessed_stack_comes_first_and_nothing_is_a_pass(ask, tmp_path):
    cell = Cell(
        stack="py3.11-torch2.6.0",
        gpu="sm_61",
        pins={"python": "3.11", "cuda": "12.4", "torch": "2.6.0"},
        status=Status.PASS,
        blessed=True,
        image="registry.example/stacks@sha256:00",
        drivers=DriverRange("525.60.13", "580"),
    )
    (tmp_path / "table.json").write_bytes(to_json(Table(1, (cell,))))
    for pins in ("torch==2.8.0", ""):
        suggestion = ask("sm_61", f"--table table.json {pins}")["suggestion"]
        assert (suggestion["pins"], suggestion["image"]) == (["torch==2.6.0"], cell.image)
    assert ask("sm_60", "--table table.json torch==2.8.0")["suggestion"]["blessed"] is None
    assert ask("sm_61", "--table table.json --driver 470 torch==2.8.0")["suggestion"]["blessed"] is None
    answer = ask("sm_61", "--table table.json torch==2.6.0")
    assert answer["status"] == "expected"
    assert cell.stack in answer["findings"][-1]["message"]


def test_a_maxwell_card_is_told_about_fp16_and_its_mismatched_torchvision(cli):
    answer = cli(
        "check",
        "--gpu",
        "Quadro M4000",
        "--platform",
        "windows",
        "torch==2.1.2+cu118",
        "torchvision==0.15.2+cu118",
    )
    assert answer.code == 1
    assert "no native fp16 and no tensor cores" in answer.stdout
    assert "torch==2.1.2+cu118 torchvision==0.16.2+cu118" in answer.stdout


@pytest.mark.parametrize(
    "words",
    [
        "--gpu RTX6000",
        "--gpu T4 --driver new",
        "--gpu T4 --python 2.7",
        "--gpu T4 --platform beos",
        "--gpu T4 -r no.txt",
        "--gpu T4 torch=>2",
    ],
)
def test_bad_input(cli, words):
    answer = cli("check", *words.split())
    assert (answer.code, answer.stdout) == (2, "")
    assert words.split()[-1] in answer.stderr


def test_check_imports_no_heavy_library():
    code = (
        "import sys; from gpumatrix.cli.main import main; main(['check', '--gpu', 'T4', 'torch==1.7.1+cpu']);"
        "heavy = {'requests', 'elftools', 'rich', 'yaml', 'docker', 'jinja2'};"
        "sys.exit(' '.join(heavy & set(sys.modules)) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


def test_a_series_without_a_wheel_for_the_python_is_rejected_as_its_last_release_is():
    series = answer_to(Question(Target("sm_86"), "3.13", {"torch": "==2.3.*"}))
    assert (series.status, series.judged["torch"]) == (Status.INCOMPATIBLE, "2.3.1")
    assert series.suggestion == answer_to(Question(Target("sm_86"), "3.13", {"torch": "2.3.1"})).suggestion


def test_each_gpu_has_one_heading_for_all_its_findings(cli):
    answer = cli("check", "torch==2.8.0", "--gpu", "T4", "--gpu", "GTX 1080 Ti")
    headings = [line for line in answer.stdout.splitlines() if line.startswith("On sm_")]
    assert headings == ["On sm_61:", "On sm_75:"]


def test_the_table_at_hand_gives_the_same_answer_as_when_it_is_named(cli, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    question = ("check", "--json", "--gpu", "cpu", "--python", "3.11", "torch==2.14.1")
    at_hand = cli(*question)
    assert "these versions passed on cpu" in at_hand.stdout
    assert at_hand.json == cli(*question, "--table", "results/table.json").json


def test_a_damaged_cell_in_the_table_at_hand_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results").mkdir()
    (tmp_path / "results/table.json").write_text('{"version": 1, "cells": [{"status": "fail"}]}')
    answer = cli("check", "--gpu", "T4", "torch==2.8.0")
    assert (answer.code, "table.json" in answer.stderr) == (2, True)
