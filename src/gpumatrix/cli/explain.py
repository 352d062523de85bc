"""`gpumatrix explain`: the cause in an error log."""

import argparse
import sys

from msgspec import structs

from gpumatrix.advice.check import Suggestion
from gpumatrix.advice.explain.answer import NO_OTHER_STACK_HELPS, Explanation, explain
from gpumatrix.advice.explain.remedies.stacks import TORCH_PIN, with_numpy_range
from gpumatrix.cli.options import parse_optional
from gpumatrix.cli.output import show, show_findings, show_json, show_suggestion
from gpumatrix.errors import BadInput
from gpumatrix.gpus import parse_gpu
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause, Status
from gpumatrix.verdicts.drivers import parse_driver

_DEPEND_ON_THE_GPU = (
    Cause.ARCH_NOT_BUILT,
    Cause.ARCH_TOO_OLD,
    Cause.DRIVER_TOO_OLD,
    Cause.CPU_BUILD,
    Cause.UNKNOWN,
)
_HOW_TO_GET_UV = (
    "`pip install uv` gives uv, under any Python from 3.8. It installs into the active virtual or conda "
    "environment, or into another with --python."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", nargs="?", metavar="FILE", help="the log; - or a pipe: standard input")
    parser.add_argument("--gpu", help="the GPU that it ran on, if the log does not say")
    parser.add_argument("--driver", metavar="V", help="the driver version, if the log does not say")
    parser.add_argument(
        "--python",
        metavar="EXE",
        help="read the versions from this interpreter or environment, and this machine's GPU",
    )


def execute(arguments: argparse.Namespace) -> int:
    explanation = _explain(arguments)
    if arguments.json:
        show_json({"version": 1, **structs.asdict(explanation)})
    else:
        _show(explanation)
    return 0


def _explain(arguments: argparse.Namespace) -> Explanation:
    gpu = parse_optional(parse_gpu, arguments.gpu)
    driver = parse_optional(parse_driver, arguments.driver)
    if arguments.log is None and sys.stdin.isatty():
        raise BadInput("Give the log as a file or through a pipe, or give - and paste it.")
    environment = None
    if arguments.python is not None:
        # Only this option needs doctor's modules, which take long to import.
        from gpumatrix.advice.explain.environment import read_setup

        environment = read_setup(arguments.python)
    if arguments.log in (None, "-"):
        return explain(sys.stdin.buffer, gpu=gpu, driver=driver, environment=environment)
    try:
        with open(arguments.log, "rb") as log:
            return explain(log, gpu=gpu, driver=driver, environment=environment)
    except OSError as error:
        raise BadInput(
            f"{arguments.log[:200]}: cannot be read: {error.strerror}. "
            "Give a file, or - and the log on standard input."
        ) from error


def _show(explanation: Explanation) -> None:
    _show_findings(explanation)
    setup = explanation.setup
    machine = {"GPU": setup.gpu, "driver": setup.driver, "Python": setup.python, "platform": setup.platform}
    facts = machine | setup.system | setup.packages
    details = [f"{name} {value}" for name, value in facts.items() if value]
    if details:
        show(f"\nSetup: {', '.join(details)}")
    if setup.read_from:
        show(f"The versions were read from the environment of {setup.read_from}, not from the log.")
    if explanation.findings[0].cause not in NO_OTHER_STACK_HELPS:
        _show_check(explanation)


def _show_findings(explanation: Explanation) -> None:
    fixes_shown: set[str] = set()
    for finding in explanation.findings:
        is_repeat = finding.fix and finding.fix in fixes_shown
        show_findings([structs.replace(finding, fix="As above.") if is_repeat else finding])
        fixes_shown.add(finding.fix)
    if any("`uv pip " in fix for fix in fixes_shown):
        show(f"\n{_HOW_TO_GET_UV}")


def _show_check(explanation: Explanation) -> None:
    first, setup, suggestion = explanation.findings[0], explanation.setup, explanation.suggestion
    if explanation.check is Status.EXPECTED and first.evidence:
        show("check finds no fault in these versions alone. It knows nothing else of the environment.")
    elif explanation.check and explanation.check is not Status.UNKNOWN:
        show(f"check calls this setup {explanation.check}.")
    elif TORCH in setup.packages and not setup.gpu and first.cause in _DEPEND_ON_THE_GPU:
        show("The log names no GPU. Give --gpu to have these versions checked.")
    if suggestion and not _is_in_fix(suggestion, first.fix):
        show_suggestion(suggestion)
        if TORCH_PIN.search(suggestion.command) and "torchvision" not in suggestion.command:
            show("  If you have torchvision or torchaudio, add their names, so that they move with torch.")


def _is_in_fix(suggestion: Suggestion, fix: str) -> bool:
    """The first fix often holds the same command, with torch's companions and a range for NumPy."""
    return all(pin in fix or with_numpy_range(pin) in fix for pin in suggestion.pins)
