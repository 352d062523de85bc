"""What a group's `from` declares. Nothing is locked here."""

import pytest

from gpumatrix.errors import BadInput
from gpumatrix.matrix.load import load_plan
from gpumatrix.model.stack import Source

PYTORCHS = "https://files.pytorch.example/whl"
MIRROR = "https://wheels.example/whl/cu126"


@pytest.fixture
def stacks(write):
    def loading(text, keys="", name="requirements.txt", python="3.11"):
        write(name, text)
        group = f"{{from: ../{name}, python: {python}, {keys}}}"
        path = write("matrix/m.yaml", f"version: 1\ngpus: [cpu]\ngroups: {{app: {group}}}")
        return [row.stack for row in load_plan(path).rows]

    return loading


def test_ranges_extras_constraints_and_markers_are_kept(stacks, write):
    write("limits.txt", "scipy<1.14\nnumpy<3")
    text = "-c limits.txt\ntorch==2.8.0\nNumPy>=2\njax[cuda12]\ntomli; python_version < '3.11'"
    old, new = stacks(text, python="[3.10, 3.11]")
    assert new.packages == {"torch": "2.8.0", "jax": "auto", "numpy": "auto"}
    assert (new.ranges, new.extras) == ({"numpy": "<3,>=2", "scipy": "<1.14"}, {"jax": ("cuda12",)})
    assert "tomli" in old.packages
    assert new.id.startswith("py3.11-torch2.8.0-")


def test_the_id_follows_what_is_asked_for_and_not_how_it_is_written(stacks):
    (first,) = stacks("torch==2.8.0\nnumpy>=2,<3")
    assert stacks("# for the GPU\nNumPy <3, >=2\n\ntorch == 2.8.0") == [first]
    assert stacks('[project]\ndependencies = ["numpy>=2,<3", "torch==2.8.0"]', name="pyproject.toml") == [
        first
    ]
    assert stacks("torch==2.8.0\nnumpy>=2.1,<3")[0].id != first.id


def test_an_axis_replaces_the_files_torch_and_what_was_chosen_for_it(stacks, caplog):
    text = (
        "torch==2.8.0\ntorchvision==0.23.0\ntriton==3.4.0\nnvidia-cudnn-cu12==9.10.2.21\nnvidia-ml-py==13.0"
    )
    same, newer = stacks(text, "torch: [2.8.0, 2.10.0]")
    assert [same] == stacks(text)
    assert newer.packages == {"torch": "2.10.0", "torchvision": "auto", "nvidia-ml-py": "13.0"}
    assert "the versions of torchvision, triton and nvidia-cudnn-cu12 follow that torch" in caplog.text


@pytest.mark.parametrize(
    ("text", "keys", "cuda", "torch", "index"),
    [
        ("torch==2.8.0+cu126\ntorchvision==0.23.0+cu126", "", "12.6", "2.8.0", None),
        (f"-i {PYTORCHS}/cu126\ntorch\ntorchvision==0.23.0", "", "12.6", "auto", None),
        (f"-i {PYTORCHS}/cu126\ntorchvision==0.23.0", "torch: 2.8.0", "12.6", "2.8.0", None),
        (f"-i {PYTORCHS}/cu126\ntorch==2.8.0\ntorchvision==0.23.0", "cuda: 12.8", "12.8", "2.8.0", None),
        (f"-i {PYTORCHS}/cu126\ntorch==2.8.0\ntorchvision==0.23.0", "cuda: auto", None, "2.8.0", None),
        (f"-i {PYTORCHS}/cpu\ntorch==2.8.0\ntorchvision==0.23.0", "", None, "2.8.0+cpu", None),
        (f"-i {MIRROR}\ntorch==2.8.0\ntorchvision==0.23.0", "", None, "2.8.0", MIRROR),
        (f"--extra-index-url {MIRROR}\ntorch==2.8.0+cu126\ntorchvision", "", None, "2.8.0+cu126", MIRROR),
    ],
)
def test_pytorchs_index_becomes_cuda_and_a_mirror_a_source(stacks, text, keys, cuda, torch, index):
    (stack,) = stacks(text, keys)
    assert (stack.cuda, stack.packages["torch"]) == (cuda, torch)
    assert "+" not in stack.packages["torchvision"]
    assert stack.sources == (dict.fromkeys(["torch", "torchvision"], Source(index=index)) if index else {})


@pytest.mark.parametrize(("pin", "cuda"), [("==2.3.1", "11.8"), ("==2.8.0", "12.8")])
def test_an_extra_index_of_pytorchs_counts_only_if_the_release_has_that_build(stacks, cli, pin, cuda):
    stacks(f"--extra-index-url {PYTORCHS}/cu118\ntorch{pin}")
    assert cli("plan", "matrix/m.yaml", "--json").json["cells"][0]["pins"]["cuda"] == cuda


def test_repositories_and_wheels_become_sources_without_their_logins(stacks, write):
    write("wheels/ours-1.0-py3-none-any.whl", "")
    text = """\
        git+https://me:secret@code.example/org/Some_Lib.git@v1.2#subdirectory=python
        other @ git+ssh://git@code.example/other.git
        https://me:secret@files.example/fast-2.0%2Bcu12-py3-none-any.whl
        wheels/ours-1.0-py3-none-any.whl
        """
    (stack,) = stacks(text)
    assert stack.packages == {"fast": "2.0+cu12", "other": "auto", "ours": "1.0", "some-lib": "auto"}
    assert stack.sources["some-lib"] == Source("https://code.example/org/Some_Lib.git", "v1.2", "python")
    assert stack.sources["other"] == Source("ssh://git@code.example/other.git")
    assert stack.sources["ours"].wheel[0] == "../wheels/ours-1.0-py3-none-any.whl"
    assert "secret" not in repr(stack)


def test_what_a_stack_cannot_hold_is_named(stacks, write, caplog):
    write("setup.py", "")
    (stack,) = stacks("numpy\n-e .\n-f https://files.example/list.html\n--pre")
    assert stack.packages == {"numpy": "auto"}
    for named in (
        'the local project "." is left out',
        "https://files.example/list.html are not searched",
        "--pre is not applied",
    ):
        assert named in caplog.text


def test_condas_packages_become_wheels_only_where_the_name_is_known(stacks, caplog):
    text = "channels: [pytorch]\ndependencies: [pytorch=2.1.2, pytorch-cuda=11.8, ffmpeg, opencv, numpy=1.26]"
    (stack,) = stacks(text, name="environment.yml")
    assert (stack.cuda, stack.ranges) == ("11.8", {"numpy": "==1.26.*"})
    assert stack.packages == {"torch": "2.1.2", "numpy": "auto", "opencv-python": "auto"}
    assert "pytorch-cuda and ffmpeg; that is left out" in caplog.text


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("torch=>2", "requirements.txt", 'requirements.txt:1: "torch=>2" is not a valid requirement'),
        ("# nothing", "requirements.txt", "lists no package"),
        ("-r absent.txt", "requirements.txt", "absent.txt: cannot be read"),
        ("a @ git+https://code.example/a@-x", "requirements.txt", "is not the name of a branch"),
        ("FROM python\nRUN pip install torch", "Dockerfile", "only `check` reads"),
        ('[project]\nrequires-python = ">=3.12"', "pyproject.toml", "is for Python >=3.12, not 3.11"),
    ],
)
def test_a_mistake_in_the_file_is_one_of_the_matrix(stacks, text, name, message):
    with pytest.raises(BadInput) as raised:
        stacks(text, name=name)
    assert 'm.yaml:3: "from" in group "app"' in str(raised.value) and message in str(raised.value)
