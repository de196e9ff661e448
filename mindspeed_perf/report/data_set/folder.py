"""The folder of a data set. It is written aside, and takes an older export's place only when complete."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from mindspeed_perf import __version__
from mindspeed_perf.analysis.sources.folders import is_clutter
from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.files import safe_name

_TABLES = ("steps", "timers", "spans", "details")
# In the metadata of every file that we write. Only such files are ever replaced.
_MARK = b"mindspeed_perf_export"
_GROUP_BYTES = 16 * 2**20
_GROUPS_IN_A_FILE = 32


class _Partition:
    """One table of one launch. It holds one row group in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: list[Any] = []
        self._pending_bytes = self._groups = 0
        self._writer: Any = None

    def add(self, table: Any) -> None:
        self._pending.append(table)
        self._pending_bytes += table.nbytes
        if self._pending_bytes >= _GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        group = pa.concat_tables(self._pending).replace_schema_metadata({_MARK: __version__})
        self._pending, self._pending_bytes = [], 0
        if self._groups % _GROUPS_IN_A_FILE == 0:
            self.close()
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"part-{self._groups // _GROUPS_IN_A_FILE:05d}.parquet"
            # As a local file: Arrow would take a path with a colon for a URI.
            self._file = open(path, "xb")  # noqa: SIM115
            self._writer = pq.ParquetWriter(self._file, group.schema, compression="zstd")
        self._writer.write_table(group)
        self._groups += 1

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with self._file:
                writer.close()


class DataSet:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._partitions: dict[str, _Partition] = {}
        #: By table.
        self.rows: dict[str, int] = {}

    def begin_launch(self, launch: str) -> None:
        self.finish()
        partition = "launch=" + quote(safe_name(launch), safe="")
        self._partitions = {name: _Partition(self._folder / name / partition) for name in _TABLES}

    def add(self, name: str, table: Any) -> None:
        if len(table):
            self._partitions[name].add(table)
            self.rows[name] = self.rows.get(name, 0) + len(table)

    def finish(self) -> None:
        for partition in self._partitions.values():
            partition.flush()
            partition.close()

    def abandon(self) -> None:
        for partition in self._partitions.values():
            with suppress(OSError):
                partition.close()


@contextmanager
def replacing_data_set(folder: Path) -> Iterator[DataSet]:
    try:
        existed = folder.is_dir()
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_foreign_files(folder)
        # Inside the folder, which may be a mount point. Engines skip names that begin with a dot.
        draft = Path(tempfile.mkdtemp(".tmp", ".mindspeed-perf-", folder))
        data_set = DataSet(draft / "new")
        try:
            yield data_set
            data_set.finish()
            _refuse_foreign_files(folder)  # Again, since an export can take hours.
            _swap(folder, draft / "new", draft)
        finally:
            data_set.abandon()
            shutil.rmtree(draft, ignore_errors=True)
            if not existed:
                with suppress(OSError):
                    folder.rmdir()  # Succeeds only if it is empty.
    except FileExistsError as error:
        raise UserError(f"cannot export to {folder}: it is a file, and a data set is a folder") from error
    except OSError as error:
        raise UserError(f"cannot export to {folder}: {error.strerror or error}") from error


def _swap(folder: Path, new: Path, aside: Path) -> None:
    """All old tables leave before a new one comes, so that two exports are never seen together."""
    moves = [(folder / name, aside / name) for name in _TABLES if (folder / name).exists()]
    moves += [(new / name, folder / name) for name in _TABLES if (new / name).exists()]
    done = []
    try:
        for source, target in moves:
            os.rename(source, target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            os.rename(target, source)
        raise


def _refuse_foreign_files(folder: Path) -> None:
    for name in _TABLES:
        for path in (folder / name, *(folder / name).rglob("*")):
            if path.is_symlink() or (path.exists() and not path.is_dir() and not _is_ours(path)):
                raise UserError(f"{path} is not from an earlier export; move it, or export to another folder")


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if is_clutter(path.name):  # Left by a file manager that showed our folder.
        return True
    try:
        with open(path, "rb") as file:
            return path.name.startswith("part-") and _MARK in (pq.read_schema(file).metadata or {})
    except (OSError, pa.ArrowException):
        return False
