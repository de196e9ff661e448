"""Finds a run's files in folders as people pass them around: linked, copied, renamed or packed."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Dict, List, Sequence

from mindspeed_perf.analysis.notes import Note
from mindspeed_perf.analysis.sources.run_notes import EmptyFolder, PackedFiles, StrayFiles, UnreachablePaths
from mindspeed_perf.schema.errors import NoRunYet, UserError
from mindspeed_perf.schema.files import (
    DETAILS_SUFFIX,
    HEARTBEAT_SUFFIX,
    METRICS_SUFFIX,
    SPANS_SUFFIX,
    STEPS_SUFFIX,
)
from mindspeed_perf.schema.index import INDEX_SUFFIX
from mindspeed_perf.schema.profiles import REQUEST_NAME, is_trace_folder
from mindspeed_perf.schema.stack_dumps import STACKS_SUFFIX

#: A folder's files by their original names. Copies of one file share a name.
Listing = Dict[str, List[str]]
_RUN_SUFFIXES = (
    STEPS_SUFFIX,
    INDEX_SUFFIX,
    SPANS_SUFFIX,
    DETAILS_SUFFIX,
    HEARTBEAT_SUFFIX,
    STACKS_SUFFIX,
    METRICS_SUFFIX,
)
_COARSEST_CLOCK_S = 2
_NOT_STRAY = (*_RUN_SUFFIXES, ".tmp", ".html")
# What macOS, Windows, editors and file servers leave beside a user's files.
_CLUTTER = re.compile(
    r"\._.*|__macosx|\.ds_store|\.appledouble|thumbs\.db|desktop\.ini|.*zone\.identifier|@eadir"
    r"|\.ipynb_checkpoints|\.git|\.snapshots?|\.nfs[0-9a-f]+"
)
# As browsers and file managers name a second copy: "x (1)", "x copy 2", "x - Copy", "x 2", "Copy of x".
_COPY_MARK = re.compile(r"^copy of |(?: ?\([^()]*\)|(?: -)? copy| \d+)+(?=\.|$)")
_ARCHIVE = re.compile(r"\.(?:tar(?:\.\w+)?|tgz|tbz2?|txz|zip|7z|rar)$")
_COMPRESSED = re.compile(r"\.(?:gz|bz2|xz|zst|lz4)$")


def original_name(name: str) -> str:
    name = name.lower()
    return _COPY_MARK.sub("", name) if " " in name or "(" in name else name


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.fullmatch(original_name(name)))


def _is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(original_name(name)))


def _is_part_of_a_run(name: str) -> bool:
    """Compressed or not."""
    return _COMPRESSED.sub("", original_name(name)).endswith(_RUN_SUFFIXES)


def refuse_packed_run_or_part(path: str) -> None:
    if _is_archive(os.path.basename(path)):
        raise UserError(f"{path} is an archive, not a run directory; unpack it, and name what it holds")
    if _is_part_of_a_run(os.path.basename(path)):
        raise UserError(f"{path} is not a run directory: it is a file of one; name the directory")


@dataclass
class FoundStepFile:
    path: Path
    #: Its folder's.
    listing: Listing

    @cached_property
    def launch(self) -> str:
        return original_name(self.path.name)[: -len(STEPS_SUFFIX)]

    @property
    def index_path(self) -> Path:
        """A renamed step file has an index of its own, since it may differ from the original."""
        name = self.path.name
        stem = name[: -len(STEPS_SUFFIX)] if name.lower().endswith(STEPS_SUFFIX) else name
        return self.path.with_name(stem + INDEX_SUFFIX)


@dataclass
class _Search:
    found: list[FoundStepFile] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)
    packed: list[Path] = field(default_factory=list)
    unreachable: list[tuple[Path, str]] = field(default_factory=list)
    visited: set[str] = field(default_factory=set)
    has_run_files: bool = False
    #: With their real paths.
    folders: list[tuple[Path, str]] = field(default_factory=list)

    def walk(self, top: Path, known: KnownFolders | None) -> None:
        pending = [(top, os.path.realpath(top))]
        while pending:
            folder, real = pending.pop()
            if real in self.visited:
                continue
            self.visited.add(real)
            try:
                own = _list(folder, real) if known is None else known.listed(folder, real)
            except OSError as error:
                self.unreachable.append((folder, error.strerror or str(error)))
                continue
            self.found += own.found
            self.strays += own.strays
            self.packed += own.packed
            self.unreachable += own.unreachable
            self.has_run_files |= own.has_run_files
            pending += reversed(own.folders)

    def sort(self, folder: Path, real: str, entries: list[os.DirEntry[str]]) -> None:
        """Puts each entry into its list."""
        listing: Listing = {}
        for entry in entries:
            name = original_name(entry.name)
            if is_clutter(name) or is_trace_folder(name) or name == REQUEST_NAME:
                continue
            if entry.is_symlink() and not os.path.exists(entry.path):
                self.unreachable.append(
                    (folder / entry.name, f"it is a broken link to {os.readlink(entry.path)}")
                )
            elif entry.is_dir():
                is_link = entry.is_symlink()
                target = os.path.realpath(entry.path) if is_link else os.path.join(real, entry.name)
                # A link to a folder above leads out of the run, to its neighbours or the whole disk.
                if not (is_link and Path(target) in Path(real).parents):
                    self.folders.append((folder / entry.name, target))
            elif entry.is_file() and name.endswith(_NOT_STRAY):
                listing.setdefault(name, []).append(entry.path)
                self.has_run_files = True
                if name.endswith(STEPS_SUFFIX):
                    self.found.append(FoundStepFile(folder / entry.name, listing))
            elif _is_archive(name) or (_COMPRESSED.search(name) and _is_part_of_a_run(name)):
                self.packed.append(folder / entry.name)
            else:
                self.strays.append(folder / entry.name)


def _list(folder: Path, real: str) -> _Search:
    own = _Search()
    with os.scandir(folder) as entries:
        own.sort(folder, real, sorted(entries, key=lambda entry: entry.name))
    return own


class KnownFolders:
    """Spares a repeated search the listing of folders that have not changed."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[tuple[int, ...], _Search | None]] = {}

    def listed(self, folder: Path, real: str) -> _Search:
        # Opening it makes a network file system ask its server.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        stamp = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
        earlier_stamp, own = self._known.get(folder, ((), None))
        if own is None or stamp != earlier_stamp:
            own = _list(folder, real)
            # A file system's clock is coarse: a change soon after another may leave the same stamp.
            has_settled = stamp == earlier_stamp and abs(time.time() - status.st_ctime) > _COARSEST_CLOCK_S
            self._known[folder] = stamp, own if has_settled and not own.unreachable else None
        return own


def find_step_files(
    folders: Sequence[str | os.PathLike[str]], known: KnownFolders | None = None
) -> tuple[list[FoundStepFile], list[Note]]:
    search = _Search()
    notes: list[Note] = []
    for folder in map(Path, folders):
        _refuse_non_folder(folder)
        if os.path.realpath(folder) in search.visited:
            continue
        before = len(search.found)
        search.walk(folder, known)
        _refuse_several_runs(folder, search.found[before:])
        if len(search.found) == before:
            notes.append(EmptyFolder(folder))
    if not search.found:
        raise (UserError if search.unreachable else NoRunYet)(
            f"no run is recorded in {', '.join(map(str, folders))}{_why_nothing_is_found(search)}"
        )
    if search.unreachable:
        notes.append(UnreachablePaths(len(search.unreachable), *search.unreachable[0]))
    if search.packed:
        notes.append(PackedFiles(len(search.packed), search.packed[0]))
    if search.strays:
        notes.append(StrayFiles(len(search.strays), search.strays[0]))
    return search.found, notes


def _why_nothing_is_found(search: _Search) -> str:
    if search.packed and _is_archive(search.packed[0].name):
        return f": {search.packed[0]} is an archive; unpack it first"
    if search.packed:
        return f": its files are compressed, such as {search.packed[0]}; unpack them first, as with gunzip -r"
    if search.unreachable:
        return ": cannot open {}: {}".format(*search.unreachable[0])
    for table in (path for path in search.strays if path.suffix.lower() == ".parquet"):
        if table.parent.name.startswith("launch="):
            return ": it is a Parquet data set, which is for query engines; name the run that it came from"
        return f": to read a trace such as {table}, name the file itself"
    return f": no file's name ends in {STEPS_SUFFIX}" if search.strays or search.has_run_files else ""


def _refuse_non_folder(folder: Path) -> None:
    try:
        os.scandir(folder).close()
    except FileNotFoundError as error:
        cause = (
            f"it is a broken link to {os.readlink(folder)}" if folder.is_symlink() else "it does not exist"
        )
        raise NoRunYet(f"{folder} is not a run directory: {cause}") from error
    except NotADirectoryError as error:
        refuse_packed_run_or_part(str(folder))
        raise UserError(f"{folder} is not a run directory: it is a file") from error
    except OSError as error:
        raise UserError(f"{folder} is not a run directory: {error.strerror}") from error


def _refuse_several_runs(folder: Path, found: list[FoundStepFile]) -> None:
    """Copies of one run from several nodes share their launches; different jobs do not."""
    launches: dict[Path, set[str]] = {}
    for file in found:
        if original_name(file.path.parent.name) == "rank-00000":
            launches.setdefault(file.path.parent.parent, set()).add(file.launch)
    if len(launches) > 1 and not set.intersection(*launches.values()):
        newest = max(launches, key=lambda run: max(launches[run]))
        raise UserError(f"{folder} holds {len(launches)} runs; name one, such as the newest: {newest}")
