"""Logs for the tests of explain."""

import io

from gpumatrix.advice.explain.answer import explain

SITE = "/srv/env/lib/python3.11/site-packages"


def explained(log, **options):
    return explain(io.BytesIO(log if isinstance(log, bytes) else log.encode()), **options)


def first(log, **options):
    return explained(log, **options).findings[0]


def answer(log):
    """All that the first finding says."""
    finding = first(log)
    return f"{finding.message} {finding.fix}"


def traceback(error, *frames):
    """Each frame is `PATH` or `PATH FUNCTION`."""
    lines = ["Traceback (most recent call last):"]
    for frame in frames or ["/srv/app/train.py"]:
        path, _, function = frame.partition(" ")
        lines += [f'  File "{path}", line 7, in {function or "run"}', "    work()"]
    return "\n".join([*lines, error, ""])
