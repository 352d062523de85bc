import random
import re

import pytest

from gpumatrix.catalog.store import load_catalog
from gpumatrix.verdicts.torch_builds import as_published

CATALOG = load_catalog()
GPUS = ["sm_52", "sm_61", "sm_70", "sm_75", "sm_86", "sm_90", "sm_100", "sm_120"]
OTHERS = [
    *("onnxruntime-gpu", "torchvision", "deepspeed", "numpy", "xformers", "vllm", "sglang", "flash-attn"),
    *("flashinfer-python", "bitsandbytes", "torchao", "torchcodec", "faster-whisper", "ctranslate2"),
    *("cupy-cuda12x", "jax[cuda12]", "tensorflow", "tensorrt"),
]


def pin(name, chance):
    return f"{name}=={chance.choice(CATALOG.versions(name.partition('[')[0]))}"


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0]


def test_every_suggestion_passes_check_together_with_the_pins_that_it_leaves_alone(ask):
    chance, suggested = random.Random(13), 0
    for _ in range(120):
        names = ["torch"] * (chance.random() < 0.7) + chance.sample(OTHERS, chance.choice([1, 1, 2]))
        pins = [pin(name, chance) for name in names] + ["transformers==4.44.2"] * (chance.random() < 0.3)
        gpu = chance.choice(GPUS)
        options = {
            "--driver": chance.choice([None, None, "535.104.05", "580.95.05"]),
            "--python": chance.choice([None, "3.10", "3.12"]),
        }

        def words(pins, options=options):
            return " ".join([*(f"{key} {value}" for key, value in options.items() if value), *pins])

        suggestion = ask(gpu, words(pins))["suggestion"]
        if not suggestion:
            continue
        suggested += 1
        if suggestion["needs_other_driver"]:
            options["--driver"] = suggestion["drivers"]["floor"]
        if suggestion["needs_other_python"]:
            options["--python"] = suggestion["pythons"][-1]
        replaced = {*map(name_of, suggestion["pins"]), *suggestion["remove"]}
        kept = [each for each in pins if name_of(each) not in replaced]
        again = ask(gpu, words([*suggestion["pins"], *kept]))
        assert again["status"] == "expected", (gpu, words(pins), suggestion["pins"], again["findings"][0])
    assert suggested > 40


def test_native_code_is_preferred_to_ptx(ask):
    answer = ask("RTX 5060", "--platform windows torch==2.6.0+cu124")
    assert answer["suggestion"]["pins"] == ["torch==2.7.1+cu128"]


def test_a_pin_that_must_give_way_is_named(ask):
    command = ask("RTX 5090", "vllm==0.6.3 transformers==4.45.2 requests==2.32.3")["suggestion"]["command"]
    assert re.search(r'"transformers[<>=.,\d]+"', command) and "requests" not in command


def test_the_parts_of_jax_move_with_it(ask):
    pins = ask("RTX 5090", "jax==0.4.28 jaxlib==0.4.28 jax-cuda12-plugin==0.4.28")["suggestion"]["pins"]
    assert {"jax[cuda12]==0.6.2", "jaxlib==0.6.2", "jax-cuda12-plugin==0.6.2"} <= set(pins)


def test_a_pin_without_a_version_is_left_as_it_is(ask):
    suggestion = ask("RTX 5090", "torch==2.4.0 numpy@git+https://code.example/numpy")["suggestion"]
    assert suggestion["pins"] == ["torch==2.7.1+cu128"]


def test_the_driver_must_suit_every_gpu(ask):
    assert ask("cpu", "--gpu H100 --driver 418")["suggestion"]["needs_other_driver"]


def test_a_package_gives_way_to_its_sibling_for_another_cuda(ask):
    cupy = ask("RTX 5090", "cupy-cuda11x==13.6.0")["suggestion"]
    assert (cupy["remove"], cupy["pins"][0]) == (["cupy-cuda11x"], "cupy-cuda12x==13.6.0")
    jax = ask("A100", "--driver 535 jax[cuda13]==0.8.0")["suggestion"]
    assert (jax["pins"], jax["needs_other_driver"]) == (["jax[cuda12]==0.8.0"], False)


@pytest.mark.parametrize(
    ("pin", "platform", "published"),
    [
        ("torchaudio==0.8.1+cu111", "linux-x86_64", "torchaudio==0.8.1"),
        ("torchaudio==0.10.1+cu111", "linux-x86_64", "torchaudio==0.10.1+cu111"),
        ("torch==1.7.1+cu102", "linux-x86_64", "torch==1.7.1"),
        ("torch==1.7.1+cu110", "linux-x86_64", "torch==1.7.1+cu110"),
        ("torchvision==0.22.0+cu128", "linux-aarch64", "torchvision==0.22.0"),
        ("torchvision==0.22.0+cu128", "windows-x86_64", "torchvision==0.22.0+cu128"),
    ],
)
def test_a_pin_has_no_label_where_its_wheel_has_none(pin, platform, published):
    assert as_published(pin, platform) == published


def test_xformers_is_named_as_its_index_has_it(ask):
    def command(pins):
        return ask("A100", pins)["suggestion"]["command"]

    before_the_index = command("torch==2.0.0+cu117 xformers==0.0.20")
    assert before_the_index.endswith("numpy==1.26.4 && uv pip install xformers==0.0.19")
    assert " xformers==0.0.24+cu118 " in command("torch==2.1.2+cu118 xformers==0.0.24")
    without_label = command("torch==2.7.0+cu128 torchvision==0.20.0 xformers==0.0.30")
    assert "--torch-backend cu128" in without_label and "xformers==0.0.30" in without_label.split()


def test_a_companion_is_chosen_from_a_time_when_that_cuda_was_still_built_for(ask):
    assert ask("A100", "torch==2.11.0+cu128 torchaudio")["judged"]["torchaudio"] == "2.11.0+cu128"
    assert ask("A100", "torch==2.11.0+cu130 torchaudio")["judged"]["torchaudio"] == "2.11.1+cu130"
