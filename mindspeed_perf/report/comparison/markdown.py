"""A comparison of two runs as GitHub-flavoured Markdown, for a pull request."""

from __future__ import annotations

import re
from typing import Sequence

from mindspeed_perf.analysis.compared_parts import ComparedParts
from mindspeed_perf.analysis.comparison import Comparison
from mindspeed_perf.analysis.gate import Gate
from mindspeed_perf.report.comparison import sentences, tables
from mindspeed_perf.report.notes import note_text
from mindspeed_perf.report.wording import printable


def markdown(comparison: Comparison, parts: ComparedParts, gate: Gate | None) -> str:
    blocks = [f"**{sentences.headline(comparison)}**"]
    if gate is not None:
        blocks.append(f"**{gate.result.name}:** {sentences.gate_sentence(comparison, gate)}")
    runs = (("A", comparison.a), ("B", comparison.b))
    blocks.append(
        "\n".join(f"- {label}: {_code(run.title)} ({sentences.steps_text(run)})" for label, run in runs)
    )
    for table in tables.figure_tables(comparison, parts):
        blocks += [_table(table.columns, table.rows, "--:"), table.caption]
    settings = tables.settings(comparison)
    if settings.rows:
        rows = [[group, *map(_code, texts)] for group, *texts in settings.rows]
        blocks.append(_table(tables.SETTING_COLUMNS, rows, "---"))
    for title, arguments in settings.lists.items():
        blocks += [f"<details><summary>{title}</summary>", ", ".join(map(_code, arguments)), "</details>"]
    blocks += settings.sentences
    # Notes quote paths and names.
    blocks.append("\n".join(f"- Note: {_code(note_text(note))}" for note in comparison.notes))
    return "\n\n".join(filter(None, blocks))


def _table(columns: Sequence[str], rows: list[list[str]], alignment: str) -> str:
    lines = [columns, ["---", *[alignment] * (len(columns) - 1)], *rows]
    return "\n".join(
        "| " + " | ".join(cell.strip().replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def _code(text: str) -> str:
    """For text from the runs. Backslashes would stop markup, but not @mentions, #references and links."""
    text = printable(text).replace("\n", "\\n") or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text.strip() and text != text.strip("` ") else ""
    return f"{fence}{padding}{text}{padding}{fence}"
