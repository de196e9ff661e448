"""The names of the step figures, which are written out so that mypy can check them."""

from mindspeed_perf.analysis.sources.figures import COLUMNS, COMMUNICATION
from mindspeed_perf.schema.spans import COMMUNICATION_KEYS


def test_every_kind_of_communication_has_a_column():
    assert list(COMMUNICATION) == [f"{kind}_ms" for kind in COMMUNICATION_KEYS]


def test_no_column_is_named_twice():
    assert len(set(COLUMNS)) == len(COLUMNS)
