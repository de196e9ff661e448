"""The text to train on. Each byte is a token."""

from __future__ import annotations

from mindspeed_perf.schema.errors import UserError

VOCABULARY_SIZE = 256
_MAX_BYTES = 64 * 2**20  # Every rank holds the text, and no demo gets through more.
_HELD_OUT_SHARE = 10  # One part in ten is kept for validation.


def read(path: str | None) -> bytes:
    """The file's bytes, or without one the language reference that comes with Python."""
    if path is None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise UserError("this Python lacks pydoc_data, the default text: pass --text FILE") from None
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_BYTES)
    except OSError as error:
        raise UserError(f"cannot read {path!r} ({error.strerror}): give --text a readable file") from None


def split(path: str | None, sequence_length: int) -> tuple[bytes, bytes]:
    """The training part and the validation part, each long enough for a sequence and its labels."""
    text = read(path)
    needed = _HELD_OUT_SHARE * (sequence_length + 1)
    if len(text) < needed:
        size = f"has only {len(text)} bytes" if text else "is empty"
        raise UserError(
            f"{path or 'the default text'!r} {size}: give --text a file of at least {needed} bytes"
        )
    held_out = len(text) // _HELD_OUT_SHARE
    return text[:-held_out], text[-held_out:]
