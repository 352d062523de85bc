"""A feature that a GPU lacks rules out its own probe, and the stack only if a matrix asks for that probe."""

import pytest
from support.facts import nvidia_wheel, shape, stack, torch_wheel

from gpumatrix.model.facts import StackFacts, WheelFacts
from gpumatrix.model.stack import ProbeSet, ProbeSpec
from gpumatrix.model.target import Target
from gpumatrix.probes.registry import FIRST_NAMES, NAMES, exclusion
from gpumatrix.verdicts.evaluate import evaluate

CUDNN = nvidia_wheel("cudnn-cu12", "9.12.0", "libcudnn_ops.so.9", shapes=(shape(50, "75 80 90"),))
WITH_NEW_CUDNN = stack(torch_wheel(shape(100, "70 75 80 90")), CUDNN)


def ruled_out(evaluation):
    return {name for name, result in evaluation.probes.items() if result.status == "incompatible"}


def test_a_library_without_the_gpu_rules_out_the_probes_that_need_it_and_leaves_the_stack():
    volta = evaluate(WITH_NEW_CUDNN, Target("sm_70"))
    assert (volta.status, ruled_out(volta)) == ("expected", {"torch-conv", "torch-libraries"})
    assert not volta.probes["torch-conv"].required
    (warning,) = volta.findings
    assert warning.severity == "warning" and "nvidia-cudnn-cu12 9.12.0 has no code" in warning.message

    turing = evaluate(WITH_NEW_CUDNN, Target("sm_75"))
    assert (ruled_out(turing), turing.probes["torch-conv"].required) == (set(), True)


def test_a_matrix_that_lists_the_probe_is_held_to_it():
    listed = evaluate(WITH_NEW_CUDNN, Target("sm_70"), ProbeSet((ProbeSpec("torch-conv"),)))
    assert (listed.status, listed.findings[0].severity) == ("incompatible", "error")


def test_a_torch_without_the_gpu_excuses_nothing():
    pascal = evaluate(WITH_NEW_CUDNN, Target("sm_61"))
    assert (pascal.status, pascal.probes["torch-conv"].required) == ("incompatible", True)


@pytest.mark.parametrize(("gpu", "warns"), [("RTX 4090", True), ("RTX 3090", False)])
def test_check_says_yes_to_a_torch_whose_fft_fails_and_warns_of_that(cli, gpu, warns):
    answer = cli("check", "--json", "--gpu", gpu, "--python", "3.10", "torch==1.13.1")
    about_fft = [each["severity"] for each in answer.json["findings"] if "cuFFT" in each["message"]]
    assert (answer.code, answer.json["status"], about_fft) == (0, "expected", ["warning"] * warns)


@pytest.mark.parametrize(("python", "status"), [("3.10", "expected"), ("3.11", "incompatible")])
def test_torch_compile_is_predicted_by_the_python_and_decides_nothing(python, status):
    wheels = (torch_wheel(version="2.0.1", cuda="11.7"), WheelFacts("triton", "2.0.0"))
    cell = evaluate(StackFacts(python, wheels), Target("sm_80"))
    assert (cell.status, cell.probes["torch-compile"].status) == ("expected", status)


@pytest.mark.parametrize(
    ("torch", "gpu", "left_out"),
    [
        ("2.14.1", "sm_90", ""),
        ("2.14.1", "cpu", "torch-compile nccl-all-reduce"),
        ("2.7.1", "sm_75", "gemm-bf16-fp8"),
        ("2.7.1", "sm_61", "gemm-bf16-fp8 torch-compile"),
        ("1.13.1", "sm_80", "torch-sdpa torch-compile"),
        ("1.7.1", "sm_70", "torch-sdpa gemm-bf16-fp8 torch-libraries torch-compile"),
    ],
)
def test_where_the_torch_probes_apply(torch, gpu, left_out):
    packages = {"torch": torch, "triton": "auto"}
    later = [name for name in NAMES if name not in FIRST_NAMES]
    assert [name for name in later if exclusion(name, packages, gpu)] == left_out.split()


@pytest.mark.parametrize("beside", [(), ("torch==2.1.2",)])
@pytest.mark.parametrize(("gpu", "warns"), [("V100", True), ("T4", True), ("A100", False)])
def test_a_triton_that_lacks_a_feature_gets_one_warning_with_or_without_torch(cli, gpu, warns, beside):
    answer = cli("check", "--json", "--gpu", gpu, "triton==2.1.0", *beside).json
    severities = [each["severity"] for each in answer["findings"] if "attention kernel" in each["message"]]
    assert (answer["status"], severities) == ("expected", ["warning"] * warns)
