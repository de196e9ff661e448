"""A span in words, for the page and the trace."""

from __future__ import annotations

from mindspeed_perf.report.wording import printable
from mindspeed_perf.schema.layout import Rank
from mindspeed_perf.schema.spans import (
    FUSED,
    KIND_KEYS,
    LAUNCH_ONLY,
    RECV_NEXT,
    RECV_PREV,
    SEND_NEXT,
    SEND_PREV,
    UNFINISHED,
    SpanKind,
)

_MARKS = {LAUNCH_ONLY: "launch only", FUSED: "fused with a backward", UNFINISHED: "never stopped"}


def describe_span(
    names: list[str], place: Rank, name: int, kind: int, flags: int
) -> tuple[str, str, str, str]:
    """A span's name, kind, peers and marks, as text."""
    kind_text = KIND_KEYS.get(kind, SpanKind.OTHER.key)
    directions = (
        (SEND_NEXT, "sends to", place.next_rank, "next"),
        (RECV_PREV, "receives from", place.prev_rank, "previous"),
        (SEND_PREV, "sends back to", place.prev_rank, "previous"),
        (RECV_NEXT, "receives back from", place.next_rank, "next"),
    )
    peers = [
        f"{verb} the {side} stage" if peer is None else f"{verb} rank {peer}"
        for flag, verb, peer, side in directions
        if flags & flag
    ]
    marks = [text for flag, text in _MARKS.items() if flags & flag]
    name_text = printable(names[name]) if name < len(names) else ""
    return name_text or kind_text, kind_text, ", ".join(peers), ", ".join(marks)
