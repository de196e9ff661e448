"""Reads a file in the public trace format, as Parquet or CSV, whatever its name ends in."""

from __future__ import annotations

import gzip
import os
import zlib

from mindspeed_perf.analysis.sources.trace_checks import NotATrace, checked_table
from mindspeed_perf.analysis.sources.trace_csv import read_csv
from mindspeed_perf.analysis.sources.trace_parquet import read_parquet
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.errors import UserError

_PARQUET, _GZIP = b"PAR1", b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or zip archive; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"BZh": "compressed with bzip2; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; fetch the trace with `git lfs pull`",
}


def read_trace(path: str | os.PathLike[str]) -> TraceTable:
    try:
        content = _content(path)
        return checked_table(read_parquet(content) if content.startswith(_PARQUET) else read_csv(content))
    except NotATrace as error:
        raise UserError(f"{os.fspath(path)} is not a run directory or a trace: {error}") from error
    except UserError as error:
        raise UserError(f"{os.fspath(path)}: {error}") from error


def _content(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise UserError(f"cannot read it: {error.strerror or error}") from error
    if content.startswith(_GZIP):
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError("the gzip data is cut short or damaged; copy the file again") from error
    if not content:
        raise NotATrace("the file is empty")
    for magic, problem in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise UserError(f"it is {problem}")
    return content
