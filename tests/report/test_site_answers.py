"""The page and `check` give one answer. Most tests use a catalog with few releases, which is quick."""

import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import commands_in, open_tab, serving

from gpumatrix.advice.check.suggestion import install_command
from gpumatrix.catalog.store import SHIPPED, VARIABLE
from gpumatrix.gpus import describe
from gpumatrix.model.table import Table
from gpumatrix.model.verdict import DriverRange
from gpumatrix.report.derive import write_views
from gpumatrix.store.layout import Layout

ROOT = Path(__file__).parents[2]
FEW_RELEASES = {
    "torch": {"1.13.1", "2.4.0", "2.4.1", "2.8.0", "2.11.0", "2.14.1"},
    "onnxruntime-gpu": {"1.14.1", "1.19.2", "1.23.2", "1.32.0"},
    "xformers": {"0.0.28.post1", "0.0.29", "0.0.32.post2"},
    "deepspeed": {"0.9.5", "0.15.4"},
    "vllm": {"0.6.2", "0.11.0"},
    "jax": {"0.6.1", "0.6.2"},
}
FEW_GPUS = ("GTX 1080 Ti", "RTX 3090", "H100", "RTX 5090", "sm_87", "cpu")
# Whole branches, and releases on either side of the limits that stacks have.
DRIVERS = (
    "390 418.87 450.51 450.80.02 470 470.256.02 510 520.61.05 525 525.60 525.59.99 535 535.104.05 550.54.15"
)
DRIVERS += " 560 570 570.26 570.86.10 575.57.08 580 580.0.1 580.65.06 582.16 590 595.45.04 610"

# Typing would take a minute. This reads the question and draws the answer as the form does.
ASK_THE_PAGE = """async (questions) => {
  const answers = [];
  for (const gpu of questions) {
    const query = parseQuery(splitQuestion({ gpu, driver: "", packages: "" }));
    await Promise.all(shardsFor(query).map(loadShard));
    const drawn = element("div", answer(query, {}));
    const drivers = [...drawn.querySelectorAll("dt")].find((name) => name.textContent === "Drivers");
    answers.push({
      held: heldAnswerTo(query).answer,
      card: drawn.querySelector(".card").className,
      drivers: drivers?.nextSibling.textContent ?? null,
      commands: [...drawn.querySelectorAll(".command code")].map((code) => code.textContent),
    });
  }
  return JSON.stringify(answers);
}"""


def gpumatrix(*arguments, **variables):
    command = [sys.executable, "-m", "gpumatrix", *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | variables, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture(scope="module")
def tab():
    with open_tab() as opened:
        yield opened


@pytest.fixture(scope="module")
def small_site(tmp_path_factory):
    """An empty table with answers beside it, in a folder that looks like a clone of gpumatrix."""
    folder = tmp_path_factory.mktemp("site with answers")
    kept = []
    for line in SHIPPED.read_bytes().splitlines(keepends=True):
        release = re.match(rb'\{"name":"(.*?)","version":"(.*?)"', line)
        wanted = release and FEW_RELEASES.get(release[1].decode())
        if not wanted or release[2].decode() in wanted:
            kept.append(line)
    (folder / "catalog.jsonl").write_bytes(b"".join(kept))
    (folder / "results").mkdir()
    (folder / "src").symlink_to(ROOT / "src")
    gpumatrix(*small_arguments(folder), **{VARIABLE: str(folder / "catalog.jsonl")})
    return folder


def small_arguments(folder):
    options = [f"--gpu={gpu}" for gpu in FEW_GPUS] + [f"--package={name}" for name in FEW_RELEASES]
    return ["answers", "--out", folder, "--jobs=2", *options]


@pytest.fixture
def site(small_site, monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, str(small_site / "catalog.jsonl"))
    monkeypatch.chdir(tmp_path)  # where no table has blessed stacks for `check` to prefer
    return small_site


def open_site(tab, folder, question=None, width=1280):
    tab.set_viewport_size({"width": width, "height": 740})
    tab.goto("about:blank")
    tab.goto(f"{folder.as_uri() if isinstance(folder, Path) else folder}/results/index.html")
    if question:
        tab.get_by_role("searchbox", name="GPU").fill(question)
        expect(tab.locator("#answer")).to_have_attribute("aria-busy", "false")
    return tab.locator("#answer")


def random_torch(chance, index, is_alone):
    """As a visitor writes it, and as `check` takes it."""
    version = chance.choice(index["releases"]["torch"])
    series = version.rpartition(".")[0]
    forms = [(f"torch {version}", f"torch=={version}"), (f"pytorch v{series}", f"torch=={series}.*")]
    others = [(cuda, pin) for cuda, pin in index["builds"][version].items() if "+" in pin]
    if others:
        cuda, pin = chance.choice(others)
        forms.append((f"torch=={pin}", f"torch=={pin}"))
        forms.append(
            (f"torch {version} cuda {cuda}", f"--torch-backend={pin.partition('+')[2]} torch=={version}")
        )
    if is_alone:
        any_build = f"torch=={version}+cu{chance.choice(list(index['builds'][version])).replace('.', '')}"
        in_range = chance.choice([f"torch<={version}", f"torch~={series}.0", f"torch~={series}", "torch"])
        forms += [(any_build, any_build), (in_range, in_range)]
    return chance.choice(forms)


def random_question(chance, index):
    gpu, _, platform = chance.choice(index["targets"]).partition("-")
    kind = describe(gpu)
    on_arm = kind.on_arm or kind.products if platform == "linux-aarch64" else ()
    name = chance.choice(on_arm or [each for each in kind.products if each not in kind.on_arm] or [gpu])
    parts = [(name, f"--gpu={shlex.quote(name)}")]
    if chance.random() < 0.7:
        driver = chance.choice(DRIVERS.split())
        parts.append((chance.choice(["driver ", ""]) + driver, f"--driver={driver}"))
    if chance.random() < 0.4:
        python = chance.choice(index["pythons"])
        parts.append((f"python {python}", f"--python={python}"))
    package = chance.choice([None, None, "onnxruntime-gpu", chance.choice(list(index["releases"])[1:])])
    if (on_arm or gpu == "cpu") and chance.random() < 0.9:
        package = None  # there the page holds only torch, and hands the rest on
    if chance.random() < (0.75 if package else 0.95):
        parts.append(random_torch(chance, index, is_alone=not package))
    if package:
        pin = package + chance.choice(["", f"=={chance.choice(index['releases'][package])}"])
        parts.append((pin, pin))
    typed, arguments = zip(*parts, strict=True)
    return chance.choice([", ", " "]).join(typed), shlex.split(" ".join(arguments))


def assert_same_answer(page, checked, counts):
    held = page["held"]
    assert held["status"] == checked["status"]
    assert page["card"] == f"card is-{checked['status']}" or held["pins"]["torch"] == "-"
    counts[held["status"]] += 1
    suggestion = held.get("suggestion")
    if checked["status"] == "expected":
        assert (page["drivers"] or "any") == str(DriverRange(**(checked["suggestion"] or checked)["drivers"]))
    if held.get("judged") is None or set(checked["judged"]) > {*held["judged"]}:
        # The page stops at a fault that no other package or GPU changes, and says so.
        assert checked["status"] != "expected"
        errors = [finding["message"] for finding in checked["findings"] if finding["severity"] == "error"]
        assert not errors or any(finding["message"] in errors for finding in held["findings"])
        counts["in part"] += 1
        return
    assert (held["judged"], held.get("drivers") or {}) == (checked["judged"], checked["drivers"])
    if suggestion:
        counts["suggestion"] += 1
        for field in ("pins", "drivers", "pythons", "needs_other_driver", "needs_other_python"):
            assert (suggestion.get(field) or None) == (checked["suggestion"][field] or None), field
        assert set(suggestion["pins"]) <= set(shlex.split(page["commands"][0]))
    elif checked["status"] != "expected":
        assert " gpumatrix check " in page["commands"][-1]


def assert_agreement(tab, cli, folder, count):
    index = json.loads((folder / "results/answers/index.json").read_text())
    chance = random.Random(17)
    open_site(tab, folder)
    counts, differences = Counter(), []
    while counts["held"] < count:
        questions = [random_question(chance, index) for _ in range(250)]
        answers = json.loads(tab.evaluate(ASK_THE_PAGE, [typed for typed, _ in questions]))
        for (typed, arguments), page in zip(questions, answers, strict=True):
            counts["held" if page["held"] else "handed on"] += 1
            try:
                if page["held"]:
                    assert_same_answer(page, cli("check", "--json", *arguments).json, counts)
                else:
                    words = shlex.split(page["commands"][-1])
                    asked = re.sub(r"(--[\w-]+)=", r"\1\n", "\n".join(arguments)).split("\n")
                    assert sorted(words[words.index("check") + 1 :]) == sorted(asked)
            except AssertionError as difference:
                differences.append(f"{typed}: {str(difference)[:400]}")
        assert not differences, f"{len(differences)} differ:\n" + "\n".join(differences[:12])
    print(counts)
    assert counts["handed on"] < count / 3 and counts["in part"] < count / 3
    assert (
        min(counts["expected"], counts["incompatible"], counts["suggestion"]) > count / 8
        and counts["unknown"]
    )


def test_the_page_and_check_agree_on_two_thousand_questions(tab, cli, site):
    assert_agreement(tab, cli, site, 2000)


@pytest.mark.acceptance
def test_they_agree_with_the_whole_catalog_too(tab, cli, tmp_path, monkeypatch):
    """It takes minutes if the repository's own answers are out of date."""
    (tmp_path / "site/results").mkdir(parents=True)
    # Only in a clone can the page say how to fetch gpumatrix.
    (tmp_path / "site/src").symlink_to(ROOT / "src")
    if (ROOT / "results/answers").is_dir():
        shutil.copytree(ROOT / "results/answers", tmp_path / "site/results/answers")
    gpumatrix("answers", "--out", tmp_path / "site", GITHUB_REPOSITORY="")
    monkeypatch.chdir(tmp_path)
    assert_agreement(tab, cli, tmp_path / "site", 2000)


@pytest.mark.parametrize(
    ("question", "pins", "given_up"),
    [
        ("H100, driver 535, torch 2.11", "--driver 535 torch==2.11.*", "PyPI's build"),
        ("GTX 1080 Ti, torch 2.8", "torch==2.8.*", "PyPI's build"),
        ("RTX 5090, torch 2.4.1", "torch==2.4.1", "torch 2.4.1"),
        ("RTX 5090 535 torch 2.8", "--driver 535 torch==2.8.*", "driver 535"),
    ],
)
def test_a_no_says_what_it_gives_up_and_how_to_install_the_rest(tab, cli, site, question, pins, given_up):
    answer = open_site(tab, site, question)
    gpu = re.match(r"[^,]*?(?=,| 535)", question)[0]
    suggestion = cli("check", "--json", "--gpu", gpu, *pins.split()).json["suggestion"]
    expect(answer.locator(".gave-up strong")).to_have_text(given_up)
    install = shlex.split(commands_in(answer)[0])
    assert set(suggestion["pins"]) <= set(install)
    assert ("--torch-backend" in install) == ("--torch-backend" in suggestion["command"])


@pytest.mark.parametrize("xformers", ["0.0.19", "0.0.22", "0.0.22.post2", "0.0.22.post7", "0.0.23"])
def test_a_release_that_pytorchs_index_lacks_is_installed_as_check_does_it(tab, tmp_path, xformers):
    write_views(Table(1, ()), Layout(tmp_path))  # with the whole catalog, which has these releases
    open_site(tab, tmp_path)
    pins = ["torch==2.0.1+cu118", f"xformers=={xformers}"]
    command = tab.evaluate("(pins) => installPinsBox(pins, '3.11').querySelector('code').textContent", pins)
    installs = [line.removesuffix(" &&") for line in command.splitlines() if "pip install" in line]
    assert " && ".join(installs).replace(" --python .venv", "") == install_command(pins, [], "cu118")


@pytest.mark.parametrize(
    ("wordy", "plain"),
    [
        ("Does torch 2.8 work on my RTX 3090?", "RTX 3090, torch 2.8"),
        ("torch 2.8 on a 5090", "RTX 5090, torch 2.8"),
        ("pip install torch==2.4.1 on an H100", "H100, torch==2.4.1"),
        ("RTX A 6000, torch 2.8", "RTX A6000, torch 2.8"),
        ("RTX 3090 Ubuntu 22.04 torch 2.4", "RTX 3090, torch 2.4"),
        ("RTX 3090, torch latest", "RTX 3090, torch"),
        ("RTX 3090, Driver Version: 535.104.05   CUDA Version: 12.2", "RTX 3090, driver 535.104.05"),
    ],
)
def test_words_that_are_no_wish_do_not_change_the_answer(tab, site, wordy, plain):
    expected = open_site(tab, site, plain).inner_text()
    assert "Install it" in expected
    assert open_site(tab, site, wordy).inner_text() == expected


def test_another_cuda_build_is_a_click_away_and_keeps_its_label(tab, cli, site):
    answer = open_site(tab, site, "GTX 1080 Ti, torch 2.8, ort 1.19")
    status = cli("check", "--json", "--gpu=sm_61", "torch==2.8.0+cu126", "onnxruntime-gpu==1.19.2").json[
        "status"
    ]
    answer.get_by_role("button", name=f"CUDA 12.6: {status}").click()
    expect(tab.get_by_label("Packages")).to_have_value("torch==2.8.0+cu126, onnxruntime==1.19.2")
    expect(answer.locator(f".card.is-{status} .pins")).to_contain_text("torch 2.8.0+cu126")


def test_the_probe_filter_does_not_change_the_answer(tab, site):
    before = open_site(tab, site, "GTX 1080 Ti, torch 2.8").inner_text()
    tab.evaluate("form.elements.probe.append(new Option('imports'))")
    tab.get_by_role("combobox", name="Probe").select_option("imports")
    assert tab.locator("#answer").inner_text() == before


def test_a_question_that_is_not_held_becomes_one_command_that_fetches_gpumatrix(tab, site):
    answer = open_site(
        tab, site, "RTX 5090, torch 2.8, xformers 0.0.28.post1, transformers>=4.50, <5, cuda 12"
    )
    assert [shlex.split(command) for command in commands_in(answer)] == [
        [
            *("uvx", "--from", str(site), "gpumatrix", "check", "--gpu", "RTX 5090"),
            *("torch==2.8.*", "xformers==0.0.28.post1", "transformers>=4.50,<5"),
        ]
    ]
    expect(answer).to_contain_text("leaves out “cuda 12”")
    expect(answer.locator(".choices .chip")).to_have_text(
        [re.compile("torch 2.8"), re.compile("xformers 0.0.28.post1")]
    )


def test_a_published_page_names_its_repository_and_loads_only_what_it_needs(
    tab, cli, site, tmp_path, monkeypatch
):
    shutil.copytree(site, tmp_path / "copy", symlinks=True)
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://git.example")
    monkeypatch.setenv("GITHUB_REPOSITORY", "team/gpumatrix")
    cli("report", "--out", tmp_path / "copy")
    with serving(tmp_path / "copy") as address:
        answer = open_site(tab, address, "RTX 3090, onnxruntime 1.19")
    assert commands_in(answer)[-1].startswith(
        "uvx --from git+https://git.example/team/gpumatrix gpumatrix check"
    )
    loaded = tab.evaluate("performance.getEntriesByType('resource').map(each => new URL(each.name).pathname)")
    assert sorted(loaded) == [
        "/results/answers/onnxruntime-gpu.js",
        "/results/answers/torch-sm_86-linux-x86_64.js",
    ]


def test_answers_are_computed_once_and_the_page_says_when_they_are_old_or_gone(
    tab, cli, site, tmp_path, monkeypatch
):
    copy = tmp_path / "copy"
    shutil.copytree(site, copy, symlinks=True)
    (copy / "results/answers/mine.js").write_text("alert(1)")
    assert cli(*small_arguments(copy), "--json").json["computed"] == 0
    expect(open_site(tab, copy, "H100, torch 2.8")).not_to_contain_text("earlier version")

    assert cli("answers", "--out", copy, "--gpu=RTX 3090", "--package=torch", "--json").json["computed"] == 0
    left = sorted(path.name for path in (copy / "results/answers").iterdir())
    assert left == ["index.json", "mine.js", "torch-sm_86-linux-x86_64.js"]
    expect(open_site(tab, copy, "H100, torch 2.8")).to_contain_text("holds no answer")

    monkeypatch.delenv(VARIABLE)  # as if the catalog had gained releases
    cli("report", "--out", copy)
    expect(open_site(tab, copy, "RTX 3090, torch 2.8")).to_contain_text("earlier version")

    monkeypatch.setenv(VARIABLE, str(site / "catalog.jsonl"))
    (copy / "results/answers/torch-sm_86-linux-x86_64.js").write_text("")
    assert cli("answers", "--out", copy, "--refresh", "--json").json["computed"] == 1
    expect(open_site(tab, copy, "RTX 3090, torch 2.8")).not_to_contain_text("earlier version")

    (copy / "results/answers/torch-sm_86-linux-x86_64.js").unlink()
    answer = open_site(tab, copy, "RTX 3090, torch 2.8")
    expect(answer).to_contain_text("A file of answers is missing")
    assert commands_in(answer)[0].endswith("check --gpu 'RTX 3090' 'torch==2.8.*'")


def test_a_refresh_gives_no_answers_to_a_site_that_has_none(cli, tmp_path):
    (tmp_path / "results").mkdir()
    assert cli("answers", "--out", tmp_path, "--refresh", "--json").json["files"] == 0
    assert not (tmp_path / "results/answers").exists()


@pytest.mark.parametrize(
    ("option", "words"), [("--package=tourch", "Name one of torch, "), ("--jobs=0", "1 or more")]
)
def test_bad_options_are_refused_before_anything_is_removed(cli, site, option, words):
    before = sorted((site / "results/answers").iterdir())
    refused = cli("answers", "--out", site, option)
    assert refused.code == 2 and words in refused.stderr
    assert sorted((site / "results/answers").iterdir()) == before


@pytest.mark.parametrize(
    "question", ["GTX 1080 Ti, torch 2.8", "RTX 3090, onnxruntime 1.19", "H100, torch 2.14, ort 1.23"]
)
def test_an_answer_fits_the_narrowest_phone(tab, site, question):
    open_site(tab, site, question, width=320)
    overflow = "all => all.map(box => box.scrollWidth - box.clientWidth).filter(Boolean)"
    assert tab.locator("html, .card, .command").evaluate_all(overflow) == []


def run_in_empty_folder(folder, command):
    folder.mkdir()
    variables = {
        name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "LD_LIBRARY_PATH")
    }
    return subprocess.run(["sh", "-c", command], cwd=folder, env=variables, capture_output=True, text=True)


# ldd says what the loader would find. Only the driver's own library is missing on a machine without a GPU.
LIBRARIES_ARE_FOUND = """python -c 'import onnxruntime' &&
ldd .venv/lib/*/site-packages/onnxruntime/capi/*_cuda.so > links.txt &&
! grep 'not found' links.txt | grep -v libcuda.so.1"""


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("question", "then"),
    [
        ("RTX 3090, python 3.11, onnxruntime 1.19", LIBRARIES_ARE_FOUND),
        (
            "RTX 3090, driver 535, python 3.11, torch 2.8",
            "python -c 'import torch, triton; torch.ones(2).numpy()'",
        ),
    ],
)
def test_the_install_command_runs_in_an_empty_folder(tab, site, tmp_path, question, then):
    ended = run_in_empty_folder(
        tmp_path / "new", f"{commands_in(open_site(tab, site, question))[0]} && {then}"
    )
    assert ended.returncode == 0, ended.stderr
    if then == LIBRARIES_ARE_FOUND:
        in_a_new_shell = f". .venv/bin/activate && {then}"
        without_the_path = f". .venv/bin/activate && unset LD_LIBRARY_PATH && {then}"
        for command, code in ((in_a_new_shell, 0), (without_the_path, 1)):
            assert subprocess.run(["sh", "-c", command], cwd=tmp_path / "new").returncode == code


@pytest.mark.acceptance
def test_the_repositorys_own_page_installs_a_lock_and_fetches_gpumatrix(tab, cli, tmp_path):
    for name in ("src", ".github", "matrix", "results", "dockerfiles"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    cli("report", "--out", tmp_path / "clone")

    question = "RTX 5090, torch 2.8, xformers 0.0.29, transformers 4.50"
    command = commands_in(open_site(tab, tmp_path / "clone", question))[-1]
    assert re.match(
        r"\w+: torch 2.8.0.*xformers 0.0.29", run_in_empty_folder(tmp_path / "ask", command).stdout
    )

    with serving(tmp_path / "clone") as address:
        open_site(tab, address)
        tab.get_by_role("button", name="py3.11-torch2.8.0-ort1.23.2 on sm_86").click()
        command = commands_in(tab.get_by_role("dialog"))[0]
        ended = run_in_empty_folder(tmp_path / "lock", f"{command} && {LIBRARIES_ARE_FOUND}")
    assert ended.returncode == 0, ended.stderr
