"""Reads a file in the public trace format, as Parquet or CSV, whatever its name ends in."""

from __future__ import annotations

import gzip
import io
import os
import zlib

from mindspeed_perf.analysis.sources.other_formats import other_format
from mindspeed_perf.analysis.sources.trace_checks import MOST_BYTES, TOO_LARGE, NotATrace, checked_table
from mindspeed_perf.analysis.sources.trace_parquet import read_parquet
from mindspeed_perf.analysis.sources.trace_table import TraceTable
from mindspeed_perf.schema.errors import UserError

_PARQUET, _GZIP = b"PAR1", b"\x1f\x8b"
_BLOCK_BYTES = 2**20


def read_trace(path: str | os.PathLike[str]) -> TraceTable:
    try:
        with open(path, "rb") as file:
            content = _content(gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file)
        if content.startswith(_PARQUET):
            return checked_table(read_parquet(content))
        # Only now, so that other sources neither need its libraries nor wait for them.
        from mindspeed_perf.analysis.sources.trace_csv import read_csv

        return checked_table(read_csv(content))
    except NotATrace as error:
        raise UserError(f"{path} is not a run directory or a trace: {error}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip data is cut short or damaged; copy the file again") from error
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror or error}") from error
    except ImportError as error:
        raise UserError("a CSV needs the `report` extra: pip install pyarrow charset-normalizer") from error


def _content(file: io.BufferedIOBase) -> bytes:
    """In blocks, so that a file of another kind or of too great a size is refused early."""
    block = file.read(_BLOCK_BYTES)
    if not block:
        raise NotATrace("the file is empty")
    is_parquet = block.startswith(_PARQUET)
    if not is_parquet and (description := other_format(block)):
        raise NotATrace(f"it is {description}")
    content = io.BytesIO()
    while block:
        if not is_parquet and len(block) == _BLOCK_BYTES and b"\n" not in block and b"\r" not in block:
            raise NotATrace("it has a line of more than 1 MiB, where a CSV has a line for each operation")
        if content.tell() + len(block) > MOST_BYTES:
            raise UserError(TOO_LARGE)
        content.write(block)
        block = file.read(_BLOCK_BYTES)
    return content.getvalue()
