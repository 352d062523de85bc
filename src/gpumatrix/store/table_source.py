"""Finding and reading a table: from an option, the environment, or `results/`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urljoin, urlsplit

import msgspec

from gpumatrix.errors import BadInput, InfrastructureError
from gpumatrix.files import read_record
from gpumatrix.formatting import without_credentials
from gpumatrix.model.table import Cell, Table, was_settled_by_a_run
from gpumatrix.model.verdict import Status
from gpumatrix.store.layout import Layout

MAX_TABLE_BYTES = 500_000_000
_WEB = ("http://", "https://")
_VARIABLE = "GPUMATRIX_TABLE"


class _UnreadTable(msgspec.Struct):
    version: Literal[1]
    cells: list[msgspec.Raw]


class _Outcome(msgspec.Struct):
    status: Status
    blessed: bool = False


@dataclass(frozen=True)
class FoundTable:
    table: Table
    address: str  # the path or URL of its table.json, without credentials

    def lock_address(self, cell: Cell) -> str | None:
        """Return the path or URL of the cell's lock, which the table gives relative to itself."""
        if not cell.lock:
            return None
        if self.address.startswith(_WEB):
            return urljoin(self.address, cell.lock)
        return str(Path(self.address).parent / cell.lock)


def _download(url: str) -> Table | None:
    import requests

    from gpumatrix.locks.settings import certificates

    raw, shown = bytearray(), without_credentials(url)
    try:
        with requests.get(url, timeout=60, stream=True, verify=certificates() or True) as response:
            if response.status_code == 404:
                return None
            response.raise_for_status()
            for chunk in response.iter_content(1 << 20):
                raw += chunk
                if len(raw) > MAX_TABLE_BYTES:
                    raise BadInput(f"{shown}: is larger than the limit of {MAX_TABLE_BYTES:,} bytes.")
    except requests.RequestException as error:
        raise InfrastructureError(
            f"The table could not be downloaded: {without_credentials(str(error))}"
        ) from error
    try:
        return msgspec.json.decode(raw, type=Table)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"{shown}: is not a gpumatrix table: {error}.") from error


def _urls_to_try(source: str) -> list[str]:
    """List where table.json may be, since people give the URL of the page or of the site's root."""
    try:
        parts = urlsplit(source)._replace(fragment="")
    except ValueError as error:
        raise BadInput(f"{without_credentials(source)}: is not a valid address.") from error
    if parts.path.endswith(".json"):
        return [parts.geturl()]
    folder = parts.path.removesuffix("/index.html").rstrip("/")
    return [parts._replace(path=f"{folder}/{name}").geturl() for name in ("table.json", "results/table.json")]


def _from_the_web(source: str) -> FoundTable:
    for url in _urls_to_try(source):
        table = _download(url)
        if table is not None:
            return FoundTable(table, without_credentials(url))
    raise BadInput(f"{without_credentials(source)}: there is no table at this address.")


def read_table(path: Path, *, allow_pipe: bool = False) -> Table:
    return read_record(path, Table, max_bytes=MAX_TABLE_BYTES, allow_pipe=allow_pipe)


def _from_disk(path: Path) -> FoundTable:
    if path.name == "index.html":
        path = path.parent
    if path.is_dir():
        table = path / "table.json"
        if not table.is_file():
            table = Layout(path).table
        return FoundTable(read_table(table), str(table))
    # `gpumatrix diff <(git show HEAD:results/table.json) results` gives a pipe.
    return FoundTable(read_table(path, allow_pipe=True), str(path))


def find_table(source: str | None) -> FoundTable | None:
    """The table at a path or URL. None only if nobody named one and `results/` has none."""
    source = source or os.environ.get(_VARIABLE)
    if not source:
        default = Layout(Path()).table
        if not default.is_file():
            return None
        return _from_disk(default)
    if source.startswith(_WEB):
        return _from_the_web(source)
    return _from_disk(Path(source))


def load_runs(source: str | None) -> Table | None:
    """The table that `find_table` gives, which may lack the cells that no run has settled.

    Most cells are predictions, and decoding those would add a twentieth to the time of `check`.
    """
    default = Layout(Path()).table
    if not (source or os.environ.get(_VARIABLE)) and default.is_file():
        with suppress(msgspec.DecodeError):  # Reading it whole then says what is wrong.
            cells = []
            for raw in read_record(default, _UnreadTable, max_bytes=MAX_TABLE_BYTES).cells:
                outcome = msgspec.json.decode(raw, type=_Outcome)
                if was_settled_by_a_run(outcome.status, outcome.blessed):
                    cells.append(msgspec.json.decode(raw, type=Cell))
            return Table(1, tuple(cells))
    found = find_table(source)
    return found.table if found else None
