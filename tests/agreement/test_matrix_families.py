"""What a matrix says of the families, from the catalog and in the shipped table."""

import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpumatrix.catalog.store import load_catalog
from gpumatrix.facts.pins import facts_from_pins
from gpumatrix.model.target import Target
from gpumatrix.report.derive import derive_table
from gpumatrix.store.results import Results
from gpumatrix.verdicts.evaluate import evaluate

DEVEL = "nvidia/cuda:12.4.1-devel-ubuntu22.04"


@pytest.fixture
def plan(cli, tmp_path):
    def planning(gpu, **group):
        matrix = tmp_path / "matrix.yaml"
        groups = {"only": {"python": "3.11", **group}}
        matrix.write_text(json.dumps({"version": 1, "gpus": [gpu], "groups": groups}))
        (cell,) = cli("plan", matrix, "--json").json["cells"]
        return cell

    return planning


@pytest.mark.parametrize(
    ("gpu", "packages", "status"),
    [
        ("K80", {"tensorrt": "11.4.0.106"}, "incompatible"),
        ("K80", {"tensorrt": "11.4"}, "incompatible"),
        ("H100", {"jax": "0.6.2"}, "incompatible"),
        ("H100", {"jax": "0.6.2", "cupy-cuda12x": "13.6.0"}, "unknown"),
        ("H100", {"jax": "0.6.2", "jax-cuda12-plugin": "0.6.2"}, "expected"),
        ("sm_120", {"cupy-cuda11x": "13.6.0"}, "incompatible"),
        ("sm_120", {"vllm": "0.6.3"}, "incompatible"),
        ("H100", {"six": "1.16.0"}, "unknown"),
    ],
)
def test_a_cell_is_expected_only_where_something_computes(plan, gpu, packages, status):
    assert plan(gpu, packages=packages)["status"] == status


@pytest.mark.parametrize(
    ("pins", "gained"),
    [
        ({"ctranslate2": "4.4.0"}, {"nvidia-cublas-cu12", "nvidia-cudnn-cu12>=8,<9"}),
        ({"ctranslate2": "4.7.1"}, {"nvidia-cublas-cu12"}),
        (
            {"tensorflow": "2.15.1"},
            {"nvidia-cudnn-cu12>=8,<9", "nvidia-cusolver-cu12", "nvidia-cuda-runtime-cu12"},
        ),
    ],
)
def test_a_lock_gains_the_libraries_that_are_loaded_at_run_time(pins, gained):
    facts, additions = facts_from_pins(pins, "3.11", load_catalog())
    assert gained <= {addition.requirement for addition in additions}
    assert evaluate(facts, Target("sm_80")).status == "expected"
    without_them = replace(
        facts, wheels=tuple(wheel for wheel in facts.wheels if wheel.name in pins), unread={}
    )
    assert evaluate(without_them, Target("sm_80")).status == "incompatible"


def test_software_that_a_package_needs_must_be_in_the_image(plan):
    deepspeed = {"torch": "2.6.0", "deepspeed": "0.15.4"}
    assert "the default base has no nvcc" in plan("A100", **deepspeed)["reason"]
    assert plan("A100", **deepspeed, base=DEVEL)["status"] == "expected"
    assert plan("cpu", **deepspeed)["status"] == "expected"

    codec = {"torch": "2.8.0", "packages": {"torchcodec": "0.7.0"}}
    assert "install ffmpeg" in plan("A100", **codec)["findings"][0]["fix"]
    assert plan("A100", **codec, **{"system-packages": ["ffmpeg"]})["status"] == "expected"


def test_what_vllm_installs_for_optional_features_does_not_decide():
    pins = {"vllm": "0.10.2", "torch": "2.8.0", "xformers": "0.0.32.post1"}
    named, _ = facts_from_pins(pins, "3.12", load_catalog())
    assert evaluate(named, Target("sm_120")).status == "incompatible"
    assert evaluate(replace(named, named=frozenset(["vllm"])), Target("sm_120")).status == "expected"


def test_a_fix_in_the_table_names_the_nearest_release_that_works(plan):
    assert plan("RTX 5090", torch="2.5.1")["findings"][0]["fix"] == "use torch 2.7.1+cu128"
    cell = plan("A100", torch="2.14.1", onnxruntime="1.23.2")
    assert cell["findings"][0]["fix"] == "use onnxruntime-gpu 1.27.0"


def test_every_incompatible_cell_of_the_shipped_table_has_a_fix_with_a_version():
    cells = derive_table(Results(Path(__file__).parents[2])).cells
    rejected = [cell for cell in cells if cell.status == "incompatible"]
    vague = {cell.findings[0].fix for cell in rejected if not re.search(r"\d\.\d", cell.findings[0].fix)}
    assert len(rejected) > 300 and not vague


def test_check_gives_the_fix_that_the_table_gives(plan, cli):
    cell = plan("B200", onnxruntime="1.32.0")
    checked = cli(
        "check", "--json", "--gpu", "B200", "--python", cell["pins"]["python"], "onnxruntime-gpu==1.32.0"
    ).json
    assert checked["findings"][0]["fix"] == cell["findings"][0]["fix"] == "use onnxruntime-gpu 1.28.0"


@pytest.mark.parametrize(("gpu", "series"), [("RTX 5090", "4.7"), ("RTX 4090", "4.5")])
def test_a_cells_fix_passes_over_releases_that_are_known_to_fall_short_on_the_gpu(plan, gpu, series):
    cell = plan(gpu, torch="2.8.0", packages={"ctranslate2": "4.4.0"})
    assert cell["findings"][0]["fix"].startswith(f"use ctranslate2 {series}.")
