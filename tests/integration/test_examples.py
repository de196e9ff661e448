"""The API page's examples and the example script run as written."""

import re

import pytest

import mindspeed_perf
from tests.support.launch import ROOT, run_python

API_PAGE = (ROOT / "docs" / "api.md").read_text()


@pytest.mark.slow
def test_the_api_pages_examples_run():
    examples = re.findall(r"```python\n(.*?)```", API_PAGE, re.DOTALL)
    assert len(examples) >= 6
    run_python(f"for example in {examples!r}: exec(example, {{}})", warm=True).check()


def test_the_api_page_covers_every_public_name():
    assert [name for name in mindspeed_perf.__all__ if f"`{name}" not in API_PAGE] == []


@pytest.mark.slow
def test_the_plain_loop(tmp_path):
    output = run_python(ROOT / "examples" / "plain_loop.py", args=[tmp_path], warm=True).check().output
    (table,) = tmp_path.glob("M_mlp_P_*_metrics.csv")
    assert len(table.read_text().splitlines()) == 21 and re.search(r"^forward +20 ", output, re.MULTILINE)
