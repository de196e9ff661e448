"""Puts a request in the run directory for as long as someone waits for it. There is one at a time."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Callable, Iterator, Sequence

from mindspeed_perf.schema.errors import UserError
from mindspeed_perf.schema.profiles import REQUEST_NAME, Request, read_request


@contextlib.contextmanager
def pending(
    request: Request, run_folders: Sequence[Path], is_over: Callable[[Request], bool]
) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether the request is still there."""
    paths = [folder / REQUEST_NAME for folder in run_folders]
    try:
        for path in paths:
            _create(path, request, is_over)
        yield lambda: all(_read(path) == request for path in paths)
    finally:
        for path in paths:
            if _read(path) == request:
                with contextlib.suppress(OSError):
                    path.unlink()


def _create(path: Path, request: Request, is_over: Callable[[Request], bool]) -> None:
    try:
        try:
            _write_new(path, request)
        except FileExistsError:
            earlier = _read(path)
            if earlier is not None and not is_over(earlier):
                raise UserError(
                    f"another request is waiting, for step {earlier.first_step}; "
                    f"try again after it, or withdraw it by removing {path}"
                ) from None
            path.unlink(missing_ok=True)
            _write_new(path, request)
    except OSError as error:
        raise UserError(f"cannot write the request {path}: {error.strerror}") from error


def _write_new(path: Path, request: Request) -> None:
    with open(path, "xb") as file:
        file.write(request.to_bytes())
    with contextlib.suppress(OSError):
        path.chmod(0o644)  # The job may run as another user.


def _read(path: Path) -> Request | None:
    try:
        return read_request(str(path))
    except (OSError, ValueError):
        return None
