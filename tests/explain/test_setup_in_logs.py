import pytest
from support.logs import explained

from gpumatrix.advice.explain.setup import LoggedEnvironment


def test_collect_env():
    log = """\
PyTorch version: 2.4.1
CUDA used to build PyTorch: 11.8
OS: Ubuntu 22.04.4 LTS (x86_64)
Python version: 3.10.12 (main) [GCC 11.4.0] (64-bit runtime)
Python platform: Linux-5.15.0-119-generic-x86_64-with-glibc2.35
CUDA runtime version: 12.4.131
GPU models and configuration:
GPU 0: NVIDIA A100-SXM4-80GB
GPU 1: NVIDIA T4
Nvidia driver version: 535.183.01
[pip3] numpy==1.26.4
[pip3] onnxruntime_gpu==1.18.1
[pip3] pytorch-lightning==2.2.0
[conda] Could not collect
"""
    packages = {"numpy": "1.26.4", "onnxruntime-gpu": "1.18.1", "torch": "2.4.1+cu118"}
    packages["pytorch-lightning"] = "2.2.0"
    assert explained(log).setup == LoggedEnvironment(
        "sm_80",
        "535.183.01",
        "3.10",
        "linux-x86_64",
        False,
        packages,
        system={"cuda": "12.4", "glibc": "2.35"},
    )


def test_ds_report():
    log = """\
torch version .................... 2.3.1+cu121
deepspeed info ................... 0.15.1, unknown, unknown
torch cuda version ............... 12.1
nvcc version ..................... 12.4
deepspeed wheel compiled w. ...... torch 2.1, cuda 11.8
"""
    assert explained(log).setup.packages == {"deepspeed": "0.15.1", "torch": "2.3.1+cu121"}


@pytest.mark.parametrize(
    ("log", "gpu"),
    [
        ("|   0  NVIDIA GeForce RTX 4090        Off |   00000000:45:00.0 Off |", "sm_89"),
        ("|   0  Tesla V100-SXM2...  Off  | 00000000:00:1E.0 Off |", "sm_70"),
        ("|   0  NVIDIA GeForce ...  Off  | 00000000:01:00.0  On |", None),
        ("Device: cuda:0 NVIDIA GeForce RTX 5070 Ti : cudaMallocAsync", "sm_120"),
        ("name: Mystery, pci bus id: 0000:00:04.0, compute capability: 7.5", "sm_75"),
        ("Your Tesla T4 GPU has compute capability 7.5.", "sm_75"),
        ("8 x A100 80GB", "sm_80"),
        ("4xV100", "sm_70"),
        ("ValueError: awq is not supported. Minimum capability: 75. Current capability: 70.", "sm_70"),
        ("Colab with a T4", "sm_75"),
        ("it runs on a 3060 here", "sm_86"),
        ("my NVIDIA Gforce GTX 1070", "sm_61"),
        ("I only have a GTX 1060 6GB", "sm_61"),
        ("\u663e\u5361\uff1a4090D", "sm_89"),
        ("I have a 4090\nDevice: cuda:0 Tesla T4", "sm_75"),
        ("resumed on 2080 samples at step 3090", None),
        ("a 2080 x 1080 image", None),
        ("layer l4 has a norm of 3", None),
        ("KeyError: a100", None),
        ("this kernel requires A100 GPU", None),
        ("saved to /runs/a100/model.pt after loss t4 fell", None),
    ],
)
def test_gpus(log, gpu):
    assert explained(log).setup.gpu == gpu


def test_the_driver_is_not_the_version_of_nvidia_smi():
    assert (
        explained("| NVIDIA-SMI 570.86.16   Driver Version: 572.16   CUDA Version: 12.8 |").setup.driver
        == "572.16"
    )


@pytest.mark.parametrize(
    ("log", "version"),
    [
        ("torch                    2.1.2+cu118", "2.1.2+cu118"),
        ("torch==2.1.2", "2.1.2"),
        ("torch==2.1.2\nSuccessfully installed filelock-3.1 torch-2.5.1", "2.5.1"),
        ("Requirement already satisfied: torch>=1.4 in /env (from timm) (2.2.0)", "2.2.0"),
        ("timm 1.0 requires torch==2.0.1, but you have torch 2.3.0 which is incompatible.", "2.3.0"),
        ("    PyTorch 2.1.0+cu121 with CUDA 1201 (you have 2.0.1+cu118)", "2.0.1+cu118"),
        ("- PyTorch version (GPU?): 2.6.0+cu124 (True)", "2.6.0+cu124"),
        ("Collecting torch==2.0.1", None),
        ("pip install torch==2.0.1", None),
        ("In PyTorch 2.6, we changed the default", None),
        ("RuntimeError: this needs PyTorch version 2.4 or later", None),
        ("torch 2.1 or newer gives faster attention", None),
        ("pytorch-lightning==2.2.0\ntorchmetrics 1.0.0", None),
    ],
)
def test_only_an_installed_version_is_picked_up(log, version):
    assert explained(log).setup.packages.get("torch") == version


def test_paths_give_the_python_and_the_platform():
    setup = explained(r'  File "C:\Python312\Lib\site-packages\x.py", line 1, in f').setup
    assert (setup.python, setup.platform) == ("3.12", "windows-x86_64")


@pytest.mark.parametrize(
    ("log", "version"),
    [
        ("Model was trained with torch 1.9.0+cu111, yours is 2.2.2+cu121. Beware.", "2.2.2+cu121"),
        ("This checkpoint was saved with torch 1.9.0", None),
        ("The project is tested on torch 2.0.1", None),
        ("We recommend torch 2.3.1", None),
        ("torch-2.1.0-cp310-cp310-win_amd64.whl is not a supported wheel on this platform", None),
        ("machine A: torch 2.1.0\nmachine B: torch 2.4.0", None),
        ("PyTorch version: 2.1.0\nPyTorch version: 2.4.0", None),
        ("PyTorch version: 2.4.0+cu118\n[pip3] torch==2.4.0", "2.4.0+cu118"),
        ("torch==2.1.0\nSuccessfully installed torch-2.5.1\nPyTorch version: 2.5.1+cu124", "2.5.1+cu124"),
        ("ERROR: No matching distribution found for torch==1.7.1\ntorch==1.7.1", None),
        ("torch : 2.2.1", "2.2.1"),
    ],
)
def test_a_version_from_elsewhere_or_in_dispute_is_no_fact(log, version):
    assert explained(log).setup.packages.get("torch") == version


@pytest.mark.parametrize(
    ("log", "field", "value"),
    [
        ("fine on my RTX 3090, broken on the RTX 5090", "gpu", None),
        ("The demo was tested on an NVIDIA A100", "gpu", None),
        ("OS: Windows 11\nlibx.so.1: cannot open shared object file", "platform", "linux-x86_64"),
        ("minimum compute capability: 8.0", "gpu", None),
        ("my RTX 5080 gives CUBLAS_STATUS_NOT_SUPPORTED", "gpu", "sm_120"),
        ("the minimum driver version is 525.60.13", "driver", None),
        ("Driver Version: 535.54.03\nDriver Version: 560.35.03", "driver", None),
        ("Python 3.9 or later is needed", "python", None),
        ("/a/lib/python3.9/os.py\n/b/lib/python3.12/os.py", "python", None),
        ("x-1.0-cp310-cp310-win_amd64.whl is not a supported wheel on this platform", "platform", None),
        ("Ignoring it: x==1.0; platform_machine == 'aarch64'", "platform", None),
        (
            "You're on macOS (`macosx_14_0_x86_64`), but `x` only has wheels for: `win_amd64`",
            "platform",
            "macos-x86_64",
        ),
        ("OS: Windows 11\n/usr/lib/python3/dist-packages/x.py", "platform", "linux-x86_64"),
    ],
)
def test_only_this_machine_is_picked_up(log, field, value):
    assert getattr(explained(log).setup, field) == value


@pytest.mark.parametrize(
    ("log", "system"),
    [
        ("Cuda compilation tools, release 11.8, V11.8.89\nmy cuda is 12.2", {"cuda": "11.8"}),
        (
            "gcc 7.5.0, CUDA10.1 + Cudnn7.6.5, glibc 2.27",
            {"cuda": "10.1", "cudnn": "7.6", "gcc": "7", "glibc": "2.27"},
        ),
        (
            "/usr/include/c++/11/tuple(4): error: see /usr/local/cuda-11.5/include/a.h",
            {"cuda": "11.5", "gcc": "11"},
        ),
        ("Loaded runtime CuDNN library: 8.0.5 but source was compiled with: 8.1.0.", {"cudnn": "8.0"}),
        ("| NVIDIA-SMI 535.54   Driver Version: 535.54.03   CUDA Version: 12.2 |", {}),
        ("This package requires CUDA 11.8 and gcc 9", {}),
        ("NCCL version 2.18.1+cuda12.1\n  - cudatoolkit=11.1\nPython 3.10.4 [GCC 11.2.0]", {}),
        ("CUDA 12.2 is installed, and it gives the following error:", {"cuda": "12.2"}),
        ("I have CUDA 11.8\nand CUDA 12.1", {}),
    ],
)
def test_the_toolkit_and_the_compiler(log, system):
    assert explained(log).setup.system == system


@pytest.mark.parametrize(
    ("log", "read"),
    [
        ("win11, python 3.9, pytorch 1.12, driver 516", ("windows-x86_64", "3.9", {"torch": "1.12"}, "516")),
        ("Ubuntu 16.04 with tensorflow-gpu 1.4", ("linux-x86_64", None, {"tensorflow": "1.4"}, None)),
        ('  File "/usr/lib/python2.7/site-packages/a/b.py", line 1', (None, "2.7", {}, None)),
        ("I installed TF 1.4 under py3.6", (None, "3.6", {"tensorflow": "1.4"}, None)),
        ("OS (e.g., Linux): Windows\nnvidia-driver-535", ("windows-x86_64", None, {}, "535")),
        (
            "pytorch   1.8.1   py3.7_cuda10.2_cudnn7.6.5_0   pytorch",
            (None, None, {"torch": "1.8.1+cu102"}, None),
        ),
        ("It works on Windows with python 3.9 and torch 1.12", (None, None, {}, None)),
        ("UserWarning: torch 2.0 is faster on Windows and Python 3.11", (None, None, {}, None)),
        ("torch 1.12\nPyTorch version: 2.1.0", (None, None, {"torch": "2.1.0"}, None)),
    ],
)
def test_a_persons_shorthand(log, read):
    setup = explained(log).setup
    assert (setup.platform, setup.python, setup.packages, setup.driver) == read


def test_composes_prefix_shows_a_container():
    assert explained("worker-1  | RuntimeError: no luck").setup.container
    assert not explained("worker | RuntimeError: no luck").setup.container


def test_under_forward_compatibility_the_driver_is_the_kernels():
    log = "Using CUDA 12.8 driver version 570.86.10 with kernel driver version 535.161.08."
    assert explained(log).setup.driver == "535.161.08"
