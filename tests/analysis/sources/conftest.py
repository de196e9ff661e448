import pytest

from mindspeed_perf.analysis.sources.trace_checks import TRACE_COLUMNS
from tests.support.trace_files import SMALL, exported, rows_of


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    exported(folder, SMALL)
    return folder / "run.parquet"


@pytest.fixture
def rows(small):
    """With the format's own columns alone, as a trace from elsewhere has them."""
    return [{name: row[name] for name in row if name in TRACE_COLUMNS} for row in rows_of(small)]
