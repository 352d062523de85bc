import subprocess
import sys
import venv

import pytest

LOG = (
    "torch==2.8.0+cu128\nRuntimeError: CUDA error: no kernel image is available for execution on the device\n"
)


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "train.log"
    path.write_text(LOG)
    return path


def test_json(cli, log):
    answer = cli("explain", log, "--gpu", "GTX 1080 Ti", "--driver", "570", "--json")
    assert answer.code == 0
    assert list(answer.json) == ["version", "findings", "setup", "check", "suggestion"]
    assert answer.json["findings"][0]["cause"] == "arch-not-built"
    assert answer.json["setup"]["gpu"] == "sm_61"
    assert answer.json["check"] == "incompatible"
    assert "torch==2.8.0+cu126" in answer.json["suggestion"]["pins"]


def test_the_suggestion_passes_check(cli, log):
    pins = cli("explain", log, "--gpu", "sm_61", "--json").json["suggestion"]["pins"]
    assert cli("check", "--gpu", "sm_61", "--platform", "linux", *pins).code == 0


def test_text_quotes_the_line_and_asks_for_the_gpu_that_is_missing(cli, log):
    text = cli("explain", log).stdout
    assert "line 2: RuntimeError: CUDA error: no kernel image" in text
    assert "Give --gpu" in text
    assert "torch==2.8.0+cu126" in cli("explain", log, "--gpu", "sm_61").stdout


def test_standard_input():
    command = [sys.executable, "-m", "gpumatrix", "explain", "-"]
    done = subprocess.run(command, input=LOG.encode("utf-16"), capture_output=True, check=True)
    assert b"[arch-not-built]" in done.stdout


def test_an_empty_log_is_unknown(cli, log):
    log.write_bytes(b"")
    assert [finding["cause"] for finding in cli("explain", log, "--json").json["findings"]] == ["unknown"]


@pytest.mark.parametrize("name", ["absent.log", "."])
def test_a_log_that_cannot_be_read(cli, tmp_path, name):
    answer = cli("explain", tmp_path / name)
    assert (answer.code, answer.stdout) == (2, "")
    assert "cannot be read" in answer.stderr


def test_a_pipe_needs_no_dash():
    command = [sys.executable, "-m", "gpumatrix", "explain"]
    assert "[arch-not-built]" in subprocess.run(command, input=LOG, capture_output=True, text=True).stdout


@pytest.fixture
def environment(tmp_path):
    """A real virtual environment, with the metadata of two packages in it."""
    folder = tmp_path / "env"
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for name, version in {"numpy": "1.26.4", "nvidia_cublas_cu12": "12.4.5.8"}.items():
        metadata = site / f"{name}-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir()
        metadata.write_text(f"Name: {name}\nVersion: {version}\n")
    return folder


def test_the_environment_gives_the_versions_and_is_said_to_have_been_read(cli, log, environment):
    log.write_text("numpy==2.1.0\nImportError: numpy.core.multiarray failed to import\n")
    text = cli("explain", log, "--python", environment).stdout
    assert "NumPy 1.x is installed" in text
    assert f"read from the environment of {environment}/bin/python" in text


def test_a_library_that_is_installed_is_not_installed_again(cli, log, environment):
    log.write_text("OSError: libcublas.so.12: cannot open shared object file\n")
    answer = cli("explain", log, "--python", environment, "--json").json
    assert answer["setup"]["read_from"] == f"{environment}/bin/python"
    assert "pip install" not in answer["findings"][0]["fix"]
    assert f"{answer['setup']['site_packages']}/nvidia/cublas/lib" in answer["findings"][0]["fix"]


def test_a_python_that_is_not_there(cli, log, tmp_path):
    answer = cli("explain", log, "--python", tmp_path / "absent")
    assert (answer.code, answer.stdout) == (2, "")


def test_a_check_that_could_only_say_unknown_is_neither_shown_nor_asked_for(cli, log):
    log.write_text("transformers==4.44.0\nRuntimeError: CUDA error: no kernel image is available\n")
    assert "--gpu" not in cli("explain", log).stdout
    assert "check calls" not in cli("explain", log, "--gpu", "sm_80").stdout


def test_the_suggestion_is_shown_unless_the_first_fix_holds_it(cli, log):
    assert "Nearest stack" not in cli("explain", log, "--gpu", "sm_61").stdout
    log.write_text("torch==2.8.0+cu128\n")
    text = cli("explain", log, "--gpu", "sm_61").stdout
    assert "Nearest stack" in text
    assert "If you have torchvision or torchaudio" in text


def test_a_program_that_is_no_python_is_bad_input(cli, log):
    answer = cli("explain", log, "--python", "/bin/false")
    assert answer.code == 2
    assert "does not start as a Python interpreter" in answer.stderr
