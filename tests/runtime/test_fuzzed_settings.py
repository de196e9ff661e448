"""Seeded property tests of the parsers for what users type. test_reading.py has those for run files."""

import os
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_perf import parse_core_list
from mindspeed_perf.runtime import session
from mindspeed_perf.schema.core_list import format_core_list
from mindspeed_perf.schema.errors import SettingError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
PIECES = [
    "0",
    "1",
    "7",
    "26",
    "8191",
    "9" * 30,
    "-",
    "_",
    ",",
    ";",
    ".",
    " ",
    "\r",
    "v",
    "e",
    "auto",
    "nan",
    "inf",
]
typed = st.lists(st.sampled_from([*PIECES, "\u0663", "\u00b2"]), max_size=7).map("".join)
any_text = typed | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)


@seeded
@given(st.sets(st.integers(0, 300), min_size=1), st.sampled_from([",", "_", " ", ", "]))
def test_a_core_list_survives_being_written_and_read(cores, separator):
    assert parse_core_list(format_core_list(cores).replace(",", separator)) == cores


@seeded
@given(any_text)
def test_any_text_is_a_core_list_or_a_value_error(text):
    try:
        cores = parse_core_list(text)
    except ValueError as error:
        assert "core" in str(error)
    else:
        assert cores and all(0 <= core <= 8191 for core in cores)


@seeded
@given(any_text)
def test_any_text_is_a_usable_setting_or_an_error_that_names_it(text):
    for setting in session.SETTINGS:
        with mock.patch.dict(os.environ, {setting.variable: text}):
            try:
                value = setting.read()
            except SettingError as error:
                assert all(part in str(error) for part in (setting.variable, repr(text), setting.accepted))
            else:
                assert not isinstance(value, (int, float)) or 0 <= value <= 1e9
