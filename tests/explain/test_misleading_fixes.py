"""A fix must not point the wrong way, contradict the log or break what works."""

import pytest
from support.logs import SITE, explained, first, traceback

from gpumatrix.advice.explain.setup import LoggedEnvironment

NO_CODE = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
NO_CUDA = "AssertionError: Torch not compiled with CUDA enabled"
NO_NAN = "AttributeError: module 'numpy' has no attribute 'NaN'"
NOT_FOUND = "cannot open shared object file: No such file or directory"
PORTABLE = r"E:\tool\python_embeded"


def raised_in(package, error, site=SITE):
    separator = "/" if site.startswith("/") else "\\"
    return traceback(error, "main.py", separator.join([site, package, "core.py"]))


@pytest.mark.parametrize(
    ("site", "pip"),
    [
        (r"C:\ui\venv\lib\site-packages", r"`C:\ui\venv\Scripts\python.exe -m pip install"),
        ("/opt/ui/venv/lib/python3.10/site-packages", "`/opt/ui/venv/bin/python -m pip install"),
        ("/opt/ui/.venv/lib/python3.10/site-packages", "`pip --python /opt/ui/.venv/bin/python install"),
        (r"C:\my tools\python_embeded\Lib\site-packages", r"`python_embeded\python.exe -m pip install"),
        ("/opt/my ui/venv/lib/python3.10/site-packages", "`pip install"),
        ("/usr/lib/python3/dist-packages", "`pip install"),
    ],
)
def test_pip_is_that_of_the_program(site, pip):
    assert pip in first(raised_in("tool", NO_NAN, site)).fix


def test_the_python_that_was_read_is_the_one_that_is_changed():
    environment = LoggedEnvironment(read_from="/envs/a/bin/python")
    assert "`pip --python /envs/a/bin/python install" in first(NO_NAN, environment=environment).fix


def test_a_portable_application_gets_uv_too_and_so_does_its_suggestion():
    log = "torch==2.9.1+cu130\n" + raised_in("torch", NO_CODE, rf"{PORTABLE}\Lib\site-packages")
    answer = explained(log, gpu="sm_61")
    start = rf"{PORTABLE}\python.exe -m pip install uv && {PORTABLE}\python.exe -m uv pip install"
    assert start in answer.findings[0].fix
    assert answer.suggestion.command.startswith(start)


COMPANION_ERRORS = [
    raised_in("torchaudio", f"OSError: libcudart.so.13: {NOT_FOUND}"),
    raised_in("torchaudio", f"OSError: libtorch_cuda_cpp.so: {NOT_FOUND}"),
    f"OSError: {SITE}/torchaudio/lib/libtorchaudio.so: undefined symbol: _ZN3c104impl3FooEv",
    "ModuleNotFoundError: No module named 'torchaudio'",
    raised_in("torchvision", "AttributeError: module 'torch.library' has no attribute 'register_fake'"),
    "RuntimeError: operator torchvision::nms does not exist",
    "torchaudio 2.6.0 requires torch==2.6.0, but you have torch 2.3.1 which is incompatible.",
]


@pytest.mark.parametrize("error", COMPANION_ERRORS)
def test_a_companion_is_moved_to_the_installed_torch(error):
    fix = first(f"torch==2.3.1\n{error}").fix
    assert all(pin in fix for pin in ("torch==2.3.1", "torchvision==0.18.1", "torchaudio==2.3.1"))


@pytest.mark.parametrize("error", COMPANION_ERRORS[:-1])
def test_an_unknown_torch_is_looked_up_before_it_is_replaced(error):
    fix = first(error).fix
    assert fix.index("`pip show torch`") < fix.index("torch==")
    assert "LD_LIBRARY_PATH" not in fix


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("AttributeError: module 'jax.core' has no attribute 'ConcreteArray'", '"jax[cuda12]<0.4.36"'),
        ("AttributeError: module 'jax.random' has no attribute 'KeyArray'", '"jax<0.4.24" "jaxlib<0.4.24"'),
        ("AttributeError: module 'jax' has no attribute 'tree_multimap'", '"jax<0.3.16" "jaxlib<0.3.16"'),
        # It came back for a few releases.
        ("module 'jax.interpreters.xla' has no attribute 'backend_specific_translations'", '"jax<0.4.24"'),
        ("jaxlib version 0.4.38 is newer than and incompatible with jax version 0.4.30.", "[cuda12]==0.4.30"),
        ("jaxlib is version 0.4.1, but this version of jax requires version >= 0.4.27.", "[cuda12]==0.4.27"),
        ("jax==0.4.33\nXlaRuntimeError: DNN library initialization failed", "[cuda12]==0.4.33"),
        ("XlaRuntimeError: DNN library initialization failed", "`pip show jax`"),
        ("AttributeError: module 'jaxlib.xla_extension' has no attribute 'Thing'", "`pip show jax jaxlib`"),
    ],
)
def test_jax_keeps_its_bound_and_its_jaxlib(log, words):
    fix = first(log).fix
    assert words in fix
    assert '-U "jax' not in fix


@pytest.mark.parametrize(
    "log",
    [
        raised_in("tensorflow", NO_CODE),
        raised_in("jax", NO_CODE),
        raised_in("cupy", NO_CODE),
        "ggml_cuda_compute_forward: ADD failed\nCUDA error: no kernel image is available",
        raised_in("jax", "RuntimeError: Unknown backend: 'gpu' requested"),
        raised_in("tensorflow", "UnknownError: CUDNN_STATUS_EXECUTION_FAILED"),
        raised_in("torch", NO_CUDA, "/Users/ann/env/lib/python3.11/site-packages"),
        "Device: AMD Radeon RX 6800\n" + raised_in("torch", NO_CUDA),
        "RuntimeError: HIP error: invalid device function",
        "torch==2.8.0+cu128\nGPU 0: NVIDIA GeForce RTX 5080\n" + traceback(NO_CODE),
        "torch==2.8.0+cu128\nRuntimeError: \"add\" not implemented for 'BFloat16'",
        "RuntimeError: \"add\" not implemented for 'Float8_e4m3fn'",
    ],
)
def test_torch_is_not_installed_where_it_cannot_help(log):
    fix = first(log).fix
    assert fix
    assert "torch==" not in fix


@pytest.mark.parametrize(
    "log",
    [
        "I tensorflow/core/util/port.cc:1] oneDNN is on\n" + raised_in("torch", NO_CODE),
        raised_in("torch", NO_CUDA, "/users/ann/env/lib/python3.11/site-packages"),
        "GPU 0: NVIDIA GeForce RTX 4060\nGPU 1: AMD Radeon RX 6400\n" + raised_in("torch", NO_CUDA),
    ],
)
def test_a_passing_mention_does_not_withhold_torch(log):
    assert "torch==" in first(log).fix


@pytest.mark.parametrize(
    ("log", "wanted", "unwanted"),
    [
        # scipy gives its names out by `import *` from private modules.
        ("AttributeError: module 'scipy.linalg' has no attribute 'tril'", "scipy<1.13", "scipy<1.8"),
        ("torch==2.9.0.dev20250701\nRuntimeError: operator torchvision::nms does not exist",
         "nightly", "torch=="),
        ("torch==2.8.0+cpu\n" + raised_in("torchaudio", f"OSError: libtorch_cuda.so: {NOT_FOUND}"),
         "torch==2.8.0+cu128", "torch==2.8.0 "),
        (f"UserWarning: Failed to load image Python extension: libtorch_cuda_cu.so: {NOT_FOUND}",
         "Nothing is needed", "torch==1.13"),
        ("jax==0.8.0\njax-cuda13-pjrt==0.8.0\nXlaRuntimeError: DNN library initialization failed",
         "jax[cuda13]==0.8.0", "cuda12"),
        ("C:\\ComfyUI_windows_portable>python main.py\n" + raised_in("a", NO_NAN, r"C:\Py\Lib\site-packages"),
         "`pip install", "python_embeded"),
        ("GPU 0: Tesla T4\nModuleNotFoundError: No module named 'flash_attn'", "sdpa", "pip install"),
        ("GPU 0: NVIDIA A100\nValueError: Your setup doesn't support bf16/gpu.", "doctor", "fp16"),
        (raised_in("torch", "RuntimeError: CUDA driver initialization failed", r"C:\e\site-packages"),
         "Reboot", "sudo"),
        (f"torch==2.4.0+cu118\n{raised_in('torch', f'ImportError: libcudnn.so.9: {NOT_FOUND}')}",
         "cu118 torch==2.4.0+cu118", "torch==2.4.0`"),
        ("ImportError: libtorch_cuda.so: undefined symbol: ncclCommRegister", "pip show torch", "torch==2"),
        ("RuntimeError: module compiled against API version 0x13", "-U numpy", "numpy<2"),
        ("numpy==1.21.5\nRuntimeError: Numpy is not available", "numpy<2", "numpy>=2"),
        ("Python 3.13.2\nImportError: _ARRAY_API not found", "no wheel for 3.13", "numpy>=2"),
        ("RuntimeError: No such operator xformers::attend", "xformers.info", "pip uninstall"),
        ("ModuleNotFoundError: No module named 'utils'", "PYTHONPATH", "pip install"),
        ("ModuleNotFoundError: No module named 'whisper'", "install openai-whisper", "install whisper"),
        ("AssertionError: MMCV==2.2.0 is used but incompatible. Please install mmcv>=2.0.0, <2.2.0.",
         "mim install", "pip install"),
        (raised_in("ext", "AttributeError: module 'torch' has no attribute 'never_was'"),
         "does not say", "-U ext torch"),
        (raised_in("torch", "RuntimeError: mat1 and mat2 shapes cannot be multiplied"), "shapes", "-U torch"),
        ("GPU 0: NVIDIA GeForce RTX 5090\nAttributeError: module 'torch' has no attribute 'rfft'",
         "no such torch is known to run on sm_120", "torch=="),
        ("Python 3.8.10\nGPU 0: NVIDIA GeForce RTX 5090\n" + NO_CODE, "Python 3.9 in place", "3.14"),
        ("torch==2.5.1+cu121\nOSError: CUDA_HOME environment variable is not set",
         "CUDA toolkit 12.1", "VERSION"),
    ],
)  # fmt: skip
def test_the_fix_agrees_with_the_facts(log, wanted, unwanted):
    fix = first(log).fix
    assert wanted in fix
    assert unwanted not in fix


def test_a_newer_asker_comes_before_an_older_torch():
    error = "cannot import name 'container_abcs' from 'torch._six'"
    fix = first(raised_in("timm", error)).fix
    assert fix.index("-U timm") < fix.index("Or run")


def test_an_edit_comes_before_an_older_torch():
    fix = first("TypeError: ReduceLROnPlateau.__init__() got an unexpected keyword argument 'verbose'").fix
    assert fix.index("leave that argument out") < fix.index("torch==")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'weigth_decay'",
         "weight_decay"),
        ("TypeError: LoraConfig.__init__() got an unexpected keyword argument 'lora_droput'", "lora_dropout"),
        ("AttributeError: 'Conv1d' object has no attribute 'weights'", "weight?"),
        ("AttributeError: module 'torch.nn' has no attribute 'MaxPool2D'", "MaxPool2d"),
        ("AttributeError: 'T5Tokenizer' object has no attribute 'cuda'", "on the model"),
        ("ImportError: cannot import name 'make_loader' from 'datasets' (/e/site-packages/datasets/a.py)",
         "__init__.py"),
        ("ImportError: cannot import name 'Dataset' from 'datasets' (/srv/app/datasets.py)", "Rename"),
        ("TypeError: Images.__getitem__() takes 1 positional argument but 2 were given", "self, index"),
    ],
)  # fmt: skip
def test_the_applications_slip_is_not_blamed_on_a_version(error, words):
    finding = first(traceback(error))
    assert finding.cause == "not-compatibility"
    assert words in finding.fix


def test_a_real_argument_of_another_release_is_not_called_misspelt():
    error = "TypeError: TrainingArguments.__init__() got an unexpected keyword argument 'evaluation_strategy'"
    assert first(traceback(error)).cause == "version-conflict"


def test_a_class_that_may_be_the_applications_is_said_to_be():
    error = "AttributeError: 'Reviews' object has no attribute 'column_names'"
    assert first(raised_in("transformers", error)).fix.startswith("If Reviews is the application's class")


def test_an_index_that_was_not_reached_says_nothing_of_the_pin():
    error = "ERROR: Could not find a version that satisfies the requirement torch==2.4.0 (from versions: {})"
    retry = "WARNING: Retrying after connection broken by 'ProxyError'\n"
    assert "could not reach" in first(retry + error.format("none")).message
    assert first(retry + error.format("2.6.0")).cause == "no-such-build"


def test_a_plug_in_that_was_skipped_at_the_start_is_not_the_answer():
    error = (
        f"cannot import name 'cached_download' from 'huggingface_hub' ({SITE}/huggingface_hub/__init__.py)"
    )
    skipped = f"Cannot import /srv/painter/custom_nodes/upscaler module for custom nodes: {error}\n"
    log = traceback(f"ImportError: {error}") + skipped + traceback("RuntimeError: CUDA out of memory.")
    assert first(log).cause == "out-of-memory"


def test_a_cupy_that_wants_cuda_11_is_swapped_and_not_overwritten():
    finding = first(
        f"RuntimeError: CuPy failed to load libnvrtc.so.11.2: OSError: libnvrtc.so.11.2: {NOT_FOUND}"
    )
    assert "cupy-cuda12x" not in finding.message
    assert "pip uninstall -y cupy-cuda11x && pip install cupy-cuda12x" in finding.fix


def test_releases_of_torch_that_end_at_2_2_on_a_mac_point_at_the_pythons_processor():
    log = (
        "ERROR: Could not find a version that satisfies the requirement torch==2.6.0 "
        "(from versions: 2.2.0, 2.2.1, 2.2.2)\nApple M2, macOS 14.5"
    )
    assert "arm64" in first(log).fix
    assert "arm64" not in first(log.replace("2.2.2)", "2.2.2, 2.3.0)")).fix


@pytest.mark.parametrize(("python", "numpy"), [("", '"numpy<2"'), ("Python 3.8\n", "numpy==1.24.4")])
def test_numpy_is_pinned_exactly_only_for_a_known_python(python, numpy):
    assert f" {numpy}`" in first(f"{python}torch 2.0.1+cpu\n{NO_CUDA}").fix


def test_an_installed_extension_moves_with_torch():
    fix = first(
        f"RTX 5090, vllm 0.7.3\nis not compatible with the current PyTorch installation.\n{NO_CODE}"
    ).fix
    command = fix.split("`")[1]
    assert " vllm==" in command
    assert " torch==" in command


def test_the_suggested_driver_has_its_windows_number():
    explanation = explained(f"Windows 11, RTX 4070, torch 2.6.0+cpu\n{NO_CUDA}")
    assert explanation.suggestion.drivers.floor == "528.33"


def test_the_programs_own_error_after_a_failure_is_no_second_finding():
    own = "RuntimeError: Expected all tensors to be on the same device, but found at least two devices"
    assert [each.cause for each in explained(f"{NO_CUDA}\n{own}").findings] == ["cpu-build"]


def test_a_bundled_runtime_is_the_python_that_is_changed():
    fix = first(raised_in("tool", NO_NAN, r"E:\voice\runtime\lib\site-packages")).fix
    assert r"`E:\voice\runtime\python.exe -m pip install" in fix


def test_jaxs_warning_gets_no_torch():
    fix = first("WARNING - No GPU/TPU found, falling back to CPU.").fix
    assert "jax[cuda12]" in fix
    assert "torch==" not in fix


@pytest.mark.parametrize(
    ("setup", "said", "unsaid"),
    [
        ("", "onnxruntime-gpu[cuda,cudnn]", "For CUDA 13"),
        ("T4 GPU, driver 470.82.01", '<1.19"', "For CUDA 12"),
    ],
)
def test_onnxruntime_gpu_comes_with_libraries_that_the_driver_runs(setup, said, unsaid):
    fix = first(
        f"{setup}\nSpecified provider 'CUDAExecutionProvider' is not in available provider names."
    ).fix
    assert said in fix
    assert unsaid not in fix


def test_a_release_that_uv_does_not_list_is_not_blamed_on_the_python():
    finding = first("Because there is no version of numpy==1.26.9 and you require numpy==1.26.9, we can")
    assert finding.fix.startswith("Correct the pin")


@pytest.mark.parametrize(
    ("setup", "call", "cause"),
    [
        ("", "np.sum([1], dimension=0)", "not-compatibility"),
        ("torch 2.4.0", "torch.sum(x, dimension=0)", "not-compatibility"),
        ("", "torch.sum(x, dimension=0)", "version-conflict"),
    ],
)
def test_a_keyword_that_no_release_had_is_the_applications_bug(setup, call, cause):
    log = f'{setup}\n  File "/a/b.py", line 2, in <module>\n    {call}\n'
    assert first(log + "TypeError: sum() got an unexpected keyword argument 'dimension'").cause == cause


def test_an_nvrtc_that_lacks_its_own_function_is_not_to_be_compiled():
    finding = first("Error: /opt/cuda-9/lib64/libnvrtc.so: undefined symbol: nvrtcGetCUBINSize")
    assert finding.fix.startswith("Take /opt/cuda-9/lib64 off LD_LIBRARY_PATH")


def test_faiss_for_the_cpu_is_known_in_the_words_of_python_2():
    assert "faiss-gpu" in first("AttributeError: 'module' object has no attribute 'StandardGpuResources'").fix
