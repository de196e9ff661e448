"""Everything that was released is still there. tests/support/surface.py says how the list is made."""

import json
import pickle

import pytest

import mindspeed_perf
from tests.support import surface
from tests.support.runs import report_json

SAMPLES = surface.SAMPLE.parent
RELEASED = (SAMPLES / "released-surface.txt").read_text().splitlines()


@pytest.mark.slow
def test_no_function_argument_flag_setting_or_key_has_gone():
    present = {*surface.python_api(), *surface.command_line(), *surface.json_outputs()}
    assert len(RELEASED) > 400 and [fact for fact in RELEASED if fact not in present] == []


def figures(value, path=""):
    """Every value but the sentences, which may be reworded."""
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from () if key in ("evidence", "advice", "notes") else figures(item, f"{path}/{key}")
    else:
        yield path, value


def test_the_format_1_sample_gives_the_figures_that_its_release_gave():
    released = dict(figures(json.loads((SAMPLES / "format-1-report.json").read_text())))
    now = dict(figures(report_json(surface.SAMPLE)))
    # Long gaps are now host work, which changes what the replay leaves unexplained.
    assert now["/replay_error"] == pytest.approx(released.pop("/replay_error"), abs=0.005)
    # Its advice of a smaller micro-batch left out what that costs. One run cannot tell.
    released = {path: value for path, value in released.items() if "/0/flags" not in path}
    del released["/findings/0/gain_fraction"]
    for path, value in released.items():
        assert now[path] == (
            pytest.approx(value, rel=0.01, abs=1e-3) if isinstance(value, float) else value
        ), path


def test_objects_that_were_pickled_into_a_checkpoint_still_load():
    timer, registry, collector = pickle.loads((SAMPLES / "released-objects.pickle").read_bytes())
    assert (timer.name, timer.count, collector.records) == ("load", 1, [{"step": 1}])
    assert registry is mindspeed_perf.get_timers()
