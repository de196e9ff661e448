import json

import pytest

from mindspeed_perf.analysis.sources.json_text import parse


@pytest.mark.parametrize(
    "text",
    [
        b'{"step":1,"start_s":1750000105.560534,"loss":null}\r\n',
        b"[NaN, Infinity, 1e999, 1e-320]",
        b"[18446744073709551616, -9223372036854775809, 1" + b"0" * 400 + b"]",
        b'\xef\xbb\xbf{"type":"run"}',
        b'"\\ud800"',
        b'{"a":1,"a":2}',
    ],
)
def test_it_reads_what_the_standard_parser_reads(text):
    assert repr(parse(text)) == repr(json.loads(text))


@pytest.mark.parametrize("text", [b"", b'{"step":1', b"{}{}", b'"\xff"', b"[" * 100_000], ids=range(5))
def test_damage_is_none(text):
    assert parse(text) is None
