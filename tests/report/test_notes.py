"""Analysis finds notes, and report/ words them."""

import importlib
import pkgutil

from mindspeed_perf import analysis
from mindspeed_perf.analysis.notes import Note, PlainNote
from mindspeed_perf.report import terminal


def test_every_kind_of_note_has_a_sentence():
    for module in pkgutil.walk_packages(analysis.__path__, f"{analysis.__name__}."):
        importlib.import_module(module.name)
    kinds = Note.__subclasses__()
    assert kinds and [kind for kind in kinds if kind not in terminal.note_text.registry] == []
    assert all(map(terminal.note_text, PlainNote))
