import json
import math

import numpy as np
import pytest

from mindspeed_perf.analysis.sources.figures import (
    COLUMNS,
    as_step_line,
    decode_step,
    parse_step,
    read_figures,
)

LINE = {
    "type": "step",
    "step": 7,
    "start_s": 100.5,
    "loss": None,
    "failed": True,
    "device_ms": {"forward": 2, "backward": None, "loss": 0.5, "of_a_later_release": 1},
    "host_ms": {"gc": 3.0},
    "memory": {"alloc_retries": 4},
    "spans": [1, 20, 30],
    "timers": {"mine": {"count": 1, "host_ms": 2.0, "device_ms": 3.0}},
}


def text_of(**changes):
    return json.dumps({**LINE, **changes}).encode()


@pytest.mark.parametrize("loss", [None, "nan", math.nan], ids=["null", "text", "not JSON"])
def test_each_figure_reaches_its_column(loss):
    text = text_of(loss=loss)
    figures = read_figures([decode_step(text), as_step_line(parse_step(text))])
    np.testing.assert_array_equal(*figures.rows)
    row = dict(zip(COLUMNS, figures.rows[0]))
    assert {name: value for name, value in row.items() if value > 0} == {
        **{"step": 7, "start_s": 100.5, "failed": 1, "forward_ms": 2, "loss_function_ms": 0.5},
        **{"host_gc_ms": 3, "alloc_retries": 4, "segment": 1, "first_span": 20, "span_count": 30},
    }
    assert row["optimizer_ms"] == 0 and np.isnan([row["backward_ms"], row["loss"], row["tokens"]]).all()
    assert figures.timers == {0: {"mine": (1, 2, 3)}, 1: {"mine": (1, 2, 3)}}


@pytest.mark.parametrize(
    "text",
    [
        text_of(type="checkpoint"),
        text_of(step=7.0),
        text_of(step=10**30),
        text_of(start_s=None),
        text_of(start_s="100"),
        text_of(start_s=1e300),
        text_of().replace(b"forward", b"forw\xffrd"),
        text_of()[:-5],
        b"[]",
    ],
    ids=range(9),
)
def test_both_readers_refuse_what_is_no_step(text):
    assert decode_step(text) is None and parse_step(text) is None


@pytest.mark.parametrize("damage", [{"memory": 3}, {"spans": [1]}, {"loss": [1]}, {"tokens": "many"}])
def test_a_step_with_a_value_of_the_wrong_type_counts_as_damaged(damage):
    line = decode_step(text_of(**damage))
    figures = read_figures([line, decode_step(text_of(step=8))])
    assert (line.step, figures.damaged, figures.column("step").tolist()) == (7, 1, [8])
