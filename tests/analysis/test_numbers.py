import numpy as np
import pytest

from mindspeed_perf.analysis.numbers import side_by_side


@pytest.mark.parametrize("length", [0, 5, 10_000])
def test_columns_side_by_side_equal_their_stack(length):
    columns = list(np.random.default_rng(0).random((3, length), dtype=np.float32))
    table = side_by_side(columns)
    assert table.dtype == np.float32 and np.array_equal(table, np.stack(columns, 1))
