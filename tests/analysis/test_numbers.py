import numpy as np
import pytest

from mindspeed_perf.analysis.numbers import median, percentile, side_by_side


@pytest.mark.parametrize("length", [0, 5, 10_000])
def test_columns_side_by_side_equal_their_stack(length):
    columns = list(np.random.default_rng(0).random((3, length), dtype=np.float32))
    table = side_by_side(columns)
    assert table.dtype == np.float32 and np.array_equal(table, np.stack(columns, 1))


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_percentiles_with_gaps_are_numpys(axis):
    values = np.random.default_rng(0).normal(size=(9, 6))
    values[values > 0.8] = values[3] = values[:, 2] = np.nan
    np.testing.assert_allclose(percentile(values, axis, q=10), np.nanpercentile(values, 10, axis=axis))
    np.testing.assert_allclose(median(values, axis), np.nanmedian(values, axis=axis))
