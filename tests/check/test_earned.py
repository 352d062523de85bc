"""`expected` needs everything that decides to have been read."""

import re

import pytest

WHEEL = "https://wheels.example/jp6/torch-2.8.0-cp310-cp310-linux_x86_64.whl"


def messages(answer):
    return "\n".join(finding["message"] for finding in answer["findings"])


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("torch==2.8.0 mamba-ssm==2.2.5", "mamba-ssm 2.2.5 has not been read"),
        ("torch==2.8.0 nvidia-dali-cuda120==1.50.0", "nvidia-dali-cuda120 1.50.0 has not been read"),
        ("torch==2.8.0 rembg[gpu]==2.0.67", "rembg 2.0.67 has not been read"),
        ("torch==2.8.0 git+https://code.example/kernels.git", "has not been read"),
        (f"torch@{WHEEL}", f"the wheel of torch at {WHEEL} may be any build"),
        ("--extra-index-url https://feed.example/simple onnxruntime-gpu==1.18.0", "feed.example/simple may"),
        ("--extra-index-url https://vllm.example/cu129 torch==2.9.0 vllm==0.11.2", "other builds of"),
        ("jax==0.6.2", "without an extra such as [cuda12], jax has no GPU code"),
        ("torch==2.13.0 flash-attn==2.8.3", "so pip compiles it"),
        ("--driver 550.54.15 vllm==0.11.2", "some models use kernels of vllm 0.11.2 that are PTX"),
        ("sglang[srt]==0.4.3", "a fresh install takes sgl-kernel"),
        ("torch==2.8.0 flashinfer==0.1.6", "flashinfer 0.1.6 has not been read"),
        ("six==1.16.0", "none of these pins decides"),
        ("vllm==0.10.2 transformers==4.40.0", "vllm 0.10.2 requires transformers>=4.55.2"),
    ],
)
def test_what_was_not_read_is_unknown(ask, words, reason):
    answer = ask("H100", words)
    assert answer["status"] == "unknown"
    assert reason in messages(answer)


def test_plain_packages_leave_nothing_open(ask):
    answer = ask("H100", "torch==2.8.0 transformers==4.57.1 rembg==2.0.67 uvicorn[standard] pillow>=10")
    assert answer["status"] == "expected"


def test_an_unread_package_does_not_hide_a_proven_fault(ask):
    assert ask("GTX 1080", "torch==2.8.0 mamba-ssm==2.2.5")["status"] == "incompatible"


def test_an_address_keeps_its_secrets(cli):
    secret = WHEEL.replace("://", "://me:hunter2@") + "?token=hunter2"
    answer = cli("check", "--gpu", "H100", "-f", "https://me:hunter2@feed.example/x", f"torch@{secret}")
    assert "wheels.example" in answer.stdout and "hunter2" not in answer.stdout + answer.stderr


def test_a_plain_torch_on_a_jetson_may_be_nvidias_and_a_labelled_one_is_judged(cli):
    def status(pin):
        return cli("check", "--json", "--gpu", "Jetson AGX Orin", pin).json["status"]

    assert [status("torch==2.5.0"), status("torch==2.11.0")] == ["unknown", "unknown"]
    assert [status("torch==2.9.0+cu126"), status("torch==2.11.0+cu130")] == ["incompatible", "expected"]


@pytest.mark.parametrize(
    ("gpu", "platform", "status"),
    [
        ("GH200", "linux-aarch64", "incompatible"),
        ("NVIDIA GB200", "linux-aarch64", "incompatible"),
        ("GB300", "linux-aarch64", "incompatible"),
        ("H200", "linux-x86_64", "expected"),
        ("sm_90", "linux-x86_64", "expected"),
    ],
)
def test_a_grace_machine_is_judged_as_arm(cli, monkeypatch, gpu, platform, status):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    answer = cli("check", "--json", "--gpu", gpu, "torch==2.8.0").json
    assert (answer["platform"], answer["status"]) == (platform, status)


def test_arm_wheels_are_judged_by_their_own_device_code(ask):
    assert ask("T4", "torch==2.11.0")["status"] == "expected"
    answer = ask("T4", "--platform linux-aarch64 torch==2.11.0")
    assert "holds sm_80, sm_90, sm_100, sm_110, sm_120" in answer["findings"][0]["evidence"]
    assert ask("GH200", "--platform linux-aarch64 onnxruntime-gpu==1.32.0")["status"] == "expected"


def test_every_gpu_is_judged_and_the_suggestion_fits_them_all(ask):
    answer = ask("RTX 5090", "--gpu V100 --gpu T4 torch==2.5.1")
    assert [(each["gpu"], each["status"]) for each in answer["gpus"]] == [
        ("sm_120", "incompatible"),
        ("sm_70", "expected"),
        ("sm_75", "expected"),
    ]
    assert (answer["status"], answer["gpu"]) == ("incompatible", "sm_120")
    # 2.7.1+cu128 would be nearer, and has lost the V100.
    assert answer["suggestion"]["pins"] == ["torch==2.8.0"]


@pytest.mark.parametrize(
    ("words", "condition"),
    [
        ("onnxruntime-gpu==1.28.0", "CUDA 13 and cuDNN 9 are installed"),
        ("--platform windows onnxruntime-gpu==1.28.0", "CUDA 13 and cuDNN 9 are installed and on PATH"),
        ("tensorflow==2.17.1", "CUDA 12 and cuDNN 8 are installed"),
        ("torch==2.6.0 deepspeed==0.15.4", "nvcc is installed"),
        ("torch==2.8.0 torchcodec==0.7.0", "FFmpeg's libraries are installed"),
        ("sglang==0.4.6.post5", "it is installed as sglang[srt] and nvcc is installed"),
        ("vllm==0.8.5", "transformers<5 is installed"),
        ("vllm==0.8.5 transformers==4.51.3", None),
        ("jax[cuda12]==0.4.35", "nvidia-cuda-nvcc-cu12<12.9 is installed"),
        ("tensorflow[and-cuda]==2.19.0", None),
        ("cupy-cuda12x[ctk]==14.1.0", None),
        ("jax[cuda12]==0.6.2", None),
    ],
)
def test_an_assumption_that_decides_is_in_the_headline(cli, words, condition):
    headline = cli("check", "--gpu", "RTX 4090", "--platform", "linux", *words.split()).stdout.splitlines()[0]
    assert headline.startswith("expected: ")
    assert headline.partition("), if ")[2] == (condition or "")


def test_a_torch_that_nobody_named_rejects_nothing_by_itself(ask):
    answer = ask("A100", "deepspeed==0.15.4")
    assert answer["status"] == "unknown"
    assert "a fresh install takes torch" in answer["findings"][0]["message"]
    assert ask("A100", " ".join(answer["suggestion"]["pins"]))["status"] == "expected"


def test_the_assumed_cuda_must_know_the_gpu(ask):
    assert ask("RTX 5080", "cupy-cuda12x==14.1.0")["assumes"] == ["CUDA 12.8 or a later 12.x is installed"]
    assert ask("V100", "jax[cuda12]==0.6.2")["assumes"] == ["cuDNN 9 before 9.11 is installed"]


def test_the_first_line_is_the_verdict_on_all_gpus(cli):
    shown = cli("check", "--gpu", "T4", "--gpu", "B200", "--platform", "linux", "torch==2.5.1").stdout
    lines = [line.split()[:3] for line in shown.splitlines()[2:4]]
    assert lines == [["sm_75", "Turing", "expected"], ["sm_100", "Blackwell", "incompatible"]]


@pytest.mark.parametrize("pin", ["jax", "jax==0.12.2", "jax[cuda12]==0.12.2", "jax[cuda13]==0.12.2"])
def test_a_jax_whose_plugin_is_not_published_is_never_advised(ask, pin):
    fixes = " ".join(finding["fix"] for finding in ask("H100", pin)["findings"])
    for advised in re.findall(r'"(jax\[\w+\]==[\d.]+)"', fixes) or [pin]:
        assert ask("H100", advised)["status"] == "expected"


def test_a_local_project_without_a_name_is_called_one(ask, tmp_path):
    (tmp_path / "requirements.txt").write_text("-e .\ntorch==2.8.0\n")
    answer = ask("H100", "-r requirements.txt")
    assert (answer["status"], answer["unjudged"]) == ("unknown", ['the local project "."'])
    assert 'the local project "." has not been read' in messages(answer)
