"""The text of --pipeline-model-parallel-layout, such as `Et*3|(t*4|)*2t*3mL`.

`E` is the embedding, `t` a layer, `m` a multi-token prediction layer and `L` the loss. `|` ends a position.
`*N` repeats one sign, or a group in parentheses. Groups do not nest, and commas mean nothing.
"""

from __future__ import annotations

import itertools
import re

from mindspeed_perf.stacks.configuration.choices import Placement, Refusal
from mindspeed_perf.stacks.configuration.known_flags import LAYOUT, flag

_LONGEST = 8192
# A loop on megatron.core alone may give lists of names instead of text.
_SIGNS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def read_layout(value: object, stages: int, layers: int, mtp_layers: int) -> Placement:
    text = _expanded(_as_text(value))
    positions, signs = text.split("|"), text.replace("|", "")
    if unknown := re.search(r"[^EtmL]", signs):
        raise _refusal(f"has {unknown[0]!r} where it needs E, t, m, L or |")
    if len(positions) % stages:
        raise _refusal(f"has {len(positions)} parts, which is not a multiple of the {stages} stages")
    if not re.fullmatch("Et*m*L", signs):
        raise _refusal("must have E, then every t, then any m, then L")
    if signs.count("t") != layers:
        raise _refusal(f"has {signs.count('t')} layers (t), but the model has {layers}")
    if signs.count("m") != mtp_layers:
        raise _refusal(f"has {signs.count('m')} MTP layers (m), but the model has {mtp_layers}")
    if "E" not in positions[0] or "L" not in positions[-1]:
        raise _refusal("must have E in its first part and L in its last")
    with_mtp = [position for position, part in enumerate(positions) if "m" in part]
    if len(with_mtp) > 1 or (with_mtp and with_mtp[0] < len(positions) - stages):
        raise _refusal("must have all MTP layers (m) together, in the last chunk of a stage")
    is_apart = bool(with_mtp) and "L" not in positions[with_mtp[0]]
    counts = tuple(part.count("t") for part in positions)
    return Placement(stages, counts, mtp_position=with_mtp[0] if is_apart else -1)


def write_layout(placement: Placement, mtp_layers: int) -> str:
    parts = [_repeated("t", count) for count in placement.layers]
    parts[0] = "E" + parts[0]
    parts[placement.mtp_position] += _repeated("m", mtp_layers)
    runs = [(part, len(list(run))) for part, run in itertools.groupby(parts[:-1])]
    return "".join(f"({part}|)*{n}" if n > 2 else f"{part}|" * n for part, n in runs) + parts[-1] + "L"


def _repeated(sign: str, count: int) -> str:
    return f"{sign}*{count}" if count > 2 else sign * count


def _as_text(value: object) -> str:
    text = str(value)
    if not text.startswith("[["):
        return text
    rows = re.findall(r"\[([^\[\]]*)\]", text)
    names = (re.findall("|".join(_SIGNS), row.lower()) for row in rows)
    return "|".join("".join(map(_SIGNS.__getitem__, row)) for row in names)


def _expanded(text: str) -> str:
    added = 0

    def repeat(found: re.Match[str]) -> str:
        nonlocal added
        added += len(found[1]) * int(found[2][:9])
        if added > _LONGEST:
            raise _refusal("is too long")
        return found[1] * int(found[2][:9])

    if len(text) > _LONGEST:
        raise _refusal("is too long")
    return re.sub(r"(.)\*(\d+)", repeat, re.sub(r"\(([^)]+)\)\*(\d+)", repeat, text.replace(",", "")))


def _refusal(problem: str) -> Refusal:
    return Refusal(f"{flag(LAYOUT)} {problem}.")
