import pytest
from support.logs import SITE, explained, first, traceback

OLD_DRIVER = (
    "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040).\n"
)
NO_GPU = (
    "RuntimeError: Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False."
)
CUDNN = "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
PASCAL = "GPU 0: NVIDIA GeForce GTX 1080 Ti\nPyTorch version: 2.8.0+cu128\n"


def causes(log):
    return [finding.cause for finding in explained(log).findings]


def test_the_first_real_error_comes_first_and_its_consequences_are_left_out():
    log = (
        "[rank0]: torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970\n"
        "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"
        "[rank1]: ImportError: libcudnn.so.9: cannot open shared object file\n"
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
    )
    assert causes(log) == ["out-of-memory", "library-missing"]


def test_a_bad_index_explains_the_cublas_error_printed_before_it():
    log = "CUBLAS_STATUS_NOT_INITIALIZED\nAssertion `srcIndex < srcSelectDimSize` failed.\n"
    assert set(causes(log)) == {"not-compatibility"}


def test_a_symptom_alone_lists_its_causes_and_names_the_command():
    finding = first(traceback(NO_GPU))
    assert finding.cause == "gpu-not-visible"
    assert "it can also be: cpu-build, driver-too-old" in finding.message
    assert "gpumatrix doctor" in finding.fix


def test_an_earlier_warning_settles_a_symptom():
    finding = first(OLD_DRIVER + traceback(NO_GPU))
    assert (finding.cause, finding.severity) == ("driver-too-old", "error")
    assert [line.split(":")[0] for line in finding.evidence.splitlines()] == ["line 1", "line 5"]


def test_a_warning_is_not_blamed_for_the_applications_bug():
    findings = explained(OLD_DRIVER + traceback("KeyError: 'label'")).findings
    assert [(f.cause, f.severity) for f in findings] == [
        ("not-compatibility", "error"),
        ("driver-too-old", "note"),
    ]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (OLD_DRIVER + "RuntimeError: the kettle is empty\n", "unknown"),
        (OLD_DRIVER + "RuntimeError: the GPU kettle is empty\n", "driver-too-old"),
        ("RuntimeError: the kettle is empty\n" + OLD_DRIVER, "driver-too-old"),
    ],
)
def test_a_warning_explains_an_unknown_error_only_if_that_is_about_the_gpu(log, cause):
    assert first(log).cause == cause


def test_an_error_that_the_program_survived_yields_to_the_one_that_ended_it():
    log = "ImportError: fast.so: undefined symbol: _ZN2at5emptyEv\nFalling back to the slow path.\n"
    assert first(log).cause == "abi-mismatch"
    assert first(log + traceback("ZeroDivisionError: division by zero")).cause == "not-compatibility"


def test_deepspeeds_link_tests_are_no_compile_error():
    log = "/usr/bin/ld: cannot find -laio: No such file\ncollect2: error: ld returned 1 exit status\n"
    assert first(log + traceback("KeyError: 3")).cause == "not-compatibility"


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        (["/srv/app/train.py"], "not-compatibility"),
        (["/srv/app/train.py", f"{SITE}/torch/nn/modules/module.py __getattr__"], "not-compatibility"),
        (["/srv/app/train.py", f"{SITE}/peft/tuners/lora.py"], "version-conflict"),
    ],
)
def test_the_frame_that_raised_says_whose_mistake_an_ordinary_error_is(frames, cause):
    assert first(traceback("AttributeError: 'Block' object has no attribute 'scale'", *frames)).cause == cause


def test_a_package_that_fails_while_it_is_imported_is_not_the_applications_bug():
    error = "TypeError: issubclass() arg 1 must be a class"
    frames = [
        "/srv/app/train.py <module>",
        f"{SITE}/deepspeed/__init__.py <module>",
        f"{SITE}/pydantic/main.py",
    ]
    assert first(traceback(error, *frames)).cause == "version-conflict"
    assert first(traceback(error)).cause == "not-compatibility"


def test_check_settles_a_symptom_and_suggests_a_stack():
    explanation = explained(PASCAL + traceback(CUDNN))
    assert explanation.check == "incompatible"
    assert explanation.findings[0].cause == "arch-not-built"
    assert "sm_61" in explanation.findings[0].message
    assert "CUDNN_STATUS_EXECUTION_FAILED" in explanation.findings[0].evidence
    assert "torch==2.8.0+cu126" in explanation.suggestion.pins


def test_check_picks_another_cause_than_the_symptoms_likeliest():
    setup = "GPU 0: NVIDIA A100-SXM4-40GB\nNvidia driver version: 470.57.02\nPyTorch version: 2.8.0+cu128\n"
    assert first(setup + traceback(NO_GPU)).cause == "driver-too-old"


def test_a_report_with_no_error_gets_checks_verdict():
    assert first(PASCAL).cause == "arch-not-built"


def test_a_stack_that_check_accepts_leaves_the_symptom_open():
    explanation = explained(PASCAL.replace("cu128", "cu126") + traceback(CUDNN))
    assert (explanation.check, explanation.suggestion) == ("expected", None)
    assert "does not settle" in explanation.findings[0].message


def test_no_stack_is_suggested_for_an_applications_bug():
    explanation = explained(PASCAL + traceback("NameError: name 'batch' is not defined"))
    assert (explanation.findings[0].cause, explanation.suggestion) == ("not-compatibility", None)


def test_a_plain_version_under_conda_is_not_taken_for_pypis_build():
    setup = "GPU 0: Tesla P100\n[pip3] torch==2.8.0\n"
    assert explained(setup).check == "incompatible"
    assert explained(setup + "[conda] blas 1.0 mkl\n").check is None
    assert explained(setup + "[conda] blas 1.0 mkl\nno kernel image is available").check is None


def test_a_loose_match_does_not_repeat_the_first_findings_cause():
    log = (
        "RuntimeError: CUDA driver version is insufficient for CUDA runtime version\n"
        "Error: the driver does not support the required API version"
    )
    assert len(explained(log.splitlines()[1]).findings) == 1
    assert explained(log.splitlines()[1]).findings[0].cause == "driver-too-old"
    assert len(explained(log).findings) == 1


def test_check_does_not_fault_the_build_of_a_program_that_ran_out_of_memory():
    log = "RTX 5080, vllm 0.9.1\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    assert [each.cause for each in explained(log).findings] == ["out-of-memory"]


def test_check_does_not_fault_a_package_that_it_only_assumed():
    log = "RTX 5080, vllm 0.9.1\nRuntimeError: Failed to find C compiler. Please specify via CC"
    assert not [each for each in explained(log).findings if each.message.startswith("torch ")]
    assert [each for each in explained(log.splitlines()[0]).findings if each.message.startswith("torch ")]
