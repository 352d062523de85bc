"""A fix is built from the facts around the error, and does not contradict them."""

import random
import re
import shlex

import pytest
from packaging.requirements import Requirement
from support.logs import SITE, explained, first, traceback

from gpumatrix.advice.explain.cures import load_cures
from gpumatrix.advice.explain.remedies.libraries.holders import holders_of
from gpumatrix.advice.explain.signatures import load_signatures
from gpumatrix.files import DATA, read_data
from gpumatrix.verdicts.nvidia import cuda_files

WINDOWS_SITE = r"C:\work\venv\Lib\site-packages"
NOT_FOUND = "cannot open shared object file: No such file or directory"
COMPLAINT = "with CUDA capability {} is not compatible with the current PyTorch installation."


def raised_in(package, error, site=SITE):
    separator = "\\" if site == WINDOWS_SITE else "/"
    return traceback(error, "main.py", separator.join([site, package, "core.py"]))


def test_a_missing_library_gives_its_wheel_its_folder_and_who_asked():
    finding = first(raised_in("fastops", f"ImportError: libnvrtc.so.12: {NOT_FOUND}"))
    assert "fastops needs libnvrtc.so.12" in finding.message
    assert 'pip install "nvidia-cuda-nvrtc-cu12"' in finding.fix
    assert f'LD_LIBRARY_PATH="{SITE}/nvidia/cuda_nvrtc/lib:' in finding.fix


def test_the_file_that_is_absent_is_told_from_the_one_that_asked_for_it():
    finding = first(
        r'Error loading "C:\app\providers_cuda.dll" which depends on "cufft64_11.dll" which is missing.'
    )
    assert "nvidia-cufft-cu12" in finding.fix
    assert r"nvidia\cufft\bin to PATH" in finding.fix


def test_the_asker_has_a_release_for_the_other_cuda():
    fix = first(raised_in("onnxruntime", f"OSError: libcublasLt.so.13: {NOT_FOUND}")).fix
    assert "onnxruntime-gpu[cuda,cudnn]>=1.21,<1.27" in fix


def test_an_older_cudnn_is_kept_from_replacing_torchs():
    assert "--target" in first(f"libcudnn_ops_infer.so.8: {NOT_FOUND}").fix
    assert "--target" not in first(f"libcudnn_ops.so.9: {NOT_FOUND}").fix


@pytest.mark.parametrize("major", [11, 12, 13])
def test_the_table_that_was_read_agrees_with_the_one_that_locks_use(major):
    for file, distribution in cuda_files(major).items():
        assert distribution in [holder.distribution for holder in holders_of(file)], file


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: cuDNN version incompatibility: PyTorch was compiled against (9, 5, 1)",
        "RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling cublasSgemm",
        "RuntimeError: GET was unable to find an engine to execute this computation",
        "Could not locate cudnn_ops64_9.dll",
        "RuntimeError: Failed to find C compiler.",
        "fatal error: Python.h: No such file or directory",
        "E cuda_dnn.cc:1] Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.3.0.",
    ],
)
def test_windows_gets_no_advice_for_linux(error):
    fix = first(raised_in("torch", error, WINDOWS_SITE)).fix
    assert fix
    assert not re.search("LD_LIBRARY_PATH|apt install", fix)


def test_an_embedded_python_gets_its_own_pip():
    site = r"D:\portable\python_embeded\Lib\site-packages"
    log = f"File \"{site}\\tool\\a.py\", line 1, in f\nAttributeError: module 'numpy' has no attribute 'NaN'"
    assert r'`D:\portable\python_embeded\python.exe -m pip install "numpy<2.0"`' in first(log).fix


def test_numpy_is_moved_away_from_the_major_that_is_installed():
    error = "ImportError: numpy.core.multiarray failed to import"
    assert '"numpy<2"' in first(f"numpy==2.2.6\n{error}").fix
    assert '"numpy<2"' not in first(f"numpy==1.26.4\n{error}").fix


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("ImportError: tokenizers>=0.20,<0.21 is required for a normal functioning of this module, but found "
         "tokenizers==0.15.2.", '"tokenizers>=0.20,<0.21"'),
        ("ImportError: Numba needs NumPy 2.1 or less. Got NumPy 2.3.", '"numpy<2.2"'),
        ("AttributeError: it was removed in JAX v0.6.0: use another (jax v0.4.25 or newer)",
         '"jax[cuda12]<0.6.0"'),
        ("ValueError: X is not supported yet in transformers==4.50.0. Please update transformers",
         "-U transformers"),
        ("ERROR: ResolutionImpossible\nxformers 0.0.27 depends on torch==2.3.1", "needs torch==2.3.1"),
        ("ERROR: No matching distribution found for torch==2.4.1+cu124", "--torch-backend cu124"),
        ("ERROR: No matching distribution found for torch==2.0.1+cu121", "torch==2.0.1+cu118"),
        ("Python 3.13.1\nERROR: No matching distribution found for torch==2.1.2", "--python 3.11"),
        ("The detected CUDA version (12.4) mismatches the version that was used to compile\nPyTorch (11.8).",
         "toolkit 11.8"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_120'", "CUDA 12.8 or later"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_35'", "Take sm_35 out"),
        ("#error -- unsupported GNU version! gcc versions later than 12 are not supported!", "g++-12"),
        ("nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.6", "560.28.03"),
        ("libcusparse.so.12: undefined symbol: __nvJitLinkCreate_12_8", '"nvidia-nvjitlink-cu12>=12.8"'),
        (f"ImportError: {SITE}/selective_scan_cuda.cpython-311.so: undefined symbol: _ZN3c104cuda3FooEv",
         "--no-build-isolation mamba-ssm"),
        ("ModuleNotFoundError: No module named 'cv2'", "pip install opencv-python"),
    ],
)  # fmt: skip
def test_the_fix_holds_what_the_message_implies(error, words):
    assert words in first(error).fix


@pytest.mark.parametrize(
    ("log", "options"),
    [
        (COMPLAINT.format("sm_120"), ["--gpu", "sm_120", "--platform", "windows"]),
        ("torch==2.9.1+cu128\n" + raised_in("torch", "no kernel image is available"), ["--gpu", "sm_61"]),
        ("The NVIDIA driver on your system is too old (found version 11040)",
         ["--gpu", "sm_86", "--driver", "470"]),
        (raised_in("torch", "Torch not compiled with CUDA enabled", WINDOWS_SITE),
         ["--gpu", "sm_75", "--platform", "windows"]),
        (raised_in("voice", "AttributeError: module 'torchaudio' has no attribute 'info'"),
         ["--gpu", "sm_89"]),
        ("AttributeError: module 'torch' has no attribute 'uint32'", ["--gpu", "sm_80"]),
    ],
)  # fmt: skip
def test_a_command_that_installs_torch_passes_check(cli, log, options):
    command = re.findall(r"`([^`]*install[^`]* torch==[^`]*)`", first(log).fix)[-1]
    pins = [word for word in shlex.split(command) if "==" in word]
    assert {pin.partition("==")[0] for pin in pins} >= {"torch", "torchvision", "torchaudio"}
    assert cli("check", *options, *pins).code == 0


def test_a_torch_that_is_too_old_moves_no_further_than_it_must():
    assert "torch==2.7.1+cu128" in first(COMPLAINT.format("sm_120")).fix


def test_harmless_lines_add_no_findings_to_a_real_error():
    log = (
        "Could not find cuda drivers on your machine, GPU will not be used.\n"
        "A matching Triton is not available\n"
        + traceback("torch.OutOfMemoryError: CUDA out of memory.")
        + traceback("subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1.")
    )
    assert [finding.cause for finding in explained(log).findings] == ["out-of-memory"]


def test_a_package_that_fails_inside_another_on_import_names_both():
    frames = ["main.py <module>", f"{SITE}/upper/parts.py <module>", f"{SITE}/lower/registry.py"]
    finding = first(traceback("ValueError: a name is required", *frames))
    assert finding.cause == "version-conflict"
    assert "upper fails in lower" in finding.message
    assert (
        first(traceback("ValueError: a name is required", frames[0], frames[2])).cause == "not-compatibility"
    )


def test_cures_name_real_signatures_and_valid_requirements():
    names = {rule.name for rule in load_signatures()}
    for name, cure in load_cures().items():
        assert cure.says or cure.signatures, name
        assert set(cure.signatures) <= names, name
        for phrase in (*cure.says, *cure.around, *cure.unless):
            assert not re.search(r"\{[^}]*[*#^$~]|^\^|\$$", phrase), name
        for quoted in re.findall(r'pip install[^`"]*"([^"]+)"', cure.fix):
            Requirement(quoted)


FRAGMENTS = [
    "ImportError:", "cannot import name 'x' from 'torch'", "No matching distribution found for torch==",
    "(from versions: 1.0;rm, 2)", "libcudart.so.", "12", "99.9", "+cu1", ": cannot open shared object file",
    "requires numpy", ">=", "==", "{torch:}", "Unsupported gpu architecture 'compute_", "'", "\n",
    "/opt/homebrew/", "ResolutionImpossible a 1 depends on b",
    "too old (found version 99990)", "NVIDIA driver on your system is",
    "no kernel image is available", "TypeError: __init__() got an unexpected keyword argument 'x'", "aarch64",
    "unsatisfied condition: cuda>=", "Python 3.99.1", "torch==0.1.2", "cudart64_1.dll not found",
]  # fmt: skip


def test_any_mixture_of_facts_gives_a_fix_with_nothing_left_open():
    dice = random.Random(0)
    for _ in range(150):
        log = dice.choice(["", " "]).join(dice.choices(FRAGMENTS, k=6))
        for finding in explained(log).findings:
            assert not re.search(r"\{\w|None|;rm", finding.fix), log


def test_an_override_that_takes_too_few_arguments_gives_the_release_that_added_one():
    error = "TypeError: RankingTrainer.log() takes 2 positional arguments but 3 were given"
    assert '"transformers<4.47"' in first(raised_in("transformers", error)).fix
    assert first(traceback(error, "main.py")).cause == "not-compatibility"


def test_a_member_that_torch_misses_on_its_own_module_comes_from_an_old_pickle():
    finding = first(raised_in("torch", "AttributeError: 'GELU' object has no attribute 'approximate'"))
    assert "torch 1.12 introduced GELU.approximate" in finding.message
    assert "state_dict" in finding.fix


def test_a_long_member_tells_the_base_class_only_of_what_may_be_a_model():
    error = "AttributeError: '{}' object has no attribute 'all_tied_weights_keys'"
    assert '"transformers<5.0"' in first(error.format("PoetModelLM")).fix
    assert first(raised_in("transformers", error.format("NoneType"))).cause == "not-compatibility"


def test_a_release_older_than_the_table_is_too_old_and_not_damaged():
    finding = first("torchvision==0.2.2\nModuleNotFoundError: No module named 'torchvision.ops'")
    assert "is probably older" in finding.message


def test_a_misspelt_member_of_a_tensor_is_the_applications_slip():
    finding = first(traceback("AttributeError: 'Tensor' object has no attribute 'sqeeze'", "main.py"))
    assert (finding.cause, finding.fix) == ("not-compatibility", "Did you mean Tensor.squeeze?")


def test_a_driver_that_is_new_enough_is_not_told_to_update():
    error = "CUDA error: CUDA driver version is insufficient for CUDA runtime version"
    assert first(f"NVIDIA-SMI 580.65.06  Driver Version: 580.65.06\n{error}").cause == "gpu-not-visible"
    assert first(f"NVIDIA-SMI 470.82.01  Driver Version: 470.82.01\n{error}").cause == "driver-too-old"


def test_an_extension_that_is_named_without_its_folder_still_gives_its_package():
    module = "flash_attn_2_cuda.cpython-312-x86_64-linux-gnu.so"
    assert "flash-attn" in first(f"{module}: undefined symbol: _ZN3c105ErrorC2E").fix


def test_a_model_type_that_is_registered_twice_needs_an_older_transformers():
    raising = "    raise ValueError(f\"'{key}' is already used by a Transformers config\")"
    frame = f'  File "{SITE}/transformers/auto.py", line 9, in register'
    log = "\n".join([frame, raising, "ValueError: 'aimv2' is already used by a Transformers config"])
    assert "transformers<4.54" in first(log).fix


def test_a_gpu_number_that_does_not_exist_is_the_programs_fault():
    assert first("RuntimeError: CUDA error: invalid device ordinal").cause == "not-compatibility"


def test_of_the_requirements_that_pip_lists_the_one_that_the_pin_breaks_is_named():
    log = """ERROR: Cannot install a and b because these package versions have conflicting dependencies.
The conflict is caused by:
    The user requested torch==2.4.0
    kornia 0.7.3 depends on torch>=1.9.1
    torchvision 0.20.1 depends on torch==2.5.1
"""
    assert first(log).fix.startswith("torchvision 0.20.1 needs torch==2.5.1.")


def test_the_cure_for_the_cufft_of_cuda_11_7_is_not_built_for_it():
    command = re.search("`(.*?)`", first("RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR").fix)[1]
    assert re.search(r"\+cu(118|1[23]\d)", command)


def test_an_old_python_still_gets_a_torch_for_a_new_gpu():
    error = "RuntimeError: nvrtc: error: invalid value for --gpu-architecture (-arch)"
    fix = first(raised_in("torch", error, "/env/lib/python3.8/site-packages")).fix
    assert "RTX 40" in fix


def test_no_cure_hides_another_of_the_same_name():
    files = (DATA / "signatures" / "cures").glob("*.toml")
    names = [name for file in files for name in read_data(f"signatures/cures/{file.name}")]
    assert sorted(names) == sorted(load_cures())
