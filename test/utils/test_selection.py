"""Compares the kernels' selection and sorting with NumPy, on seeded random input."""

import numpy as np
import pytest

from xfeat_ros.utils.selection import select_median, sort_by_key


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 96, 301])
def test_select_median_returns_the_upper_median_and_only_reorders_the_values(count):
    rng = np.random.default_rng(count)
    for _ in range(10):
        distinct = rng.normal(size=count)
        with_infinities = np.where(rng.random(count) < 0.4, np.inf, distinct)
        for values in (
            distinct,
            distinct.round(),
            np.sort(distinct),
            -np.sort(distinct),
            0 * distinct,
            with_infinities,
        ):
            reordered = values.copy()
            assert select_median(reordered) == np.sort(values)[count // 2]
            assert np.array_equal(np.sort(reordered), np.sort(values))


@pytest.mark.parametrize("nan_fraction", [0.3, 1])
def test_select_median_terminates_within_bounds_on_nan(nan_fraction):
    rng = np.random.default_rng(0)
    for count in range(1, 40):
        values = np.where(rng.random(count) < nan_fraction, np.nan, rng.normal(size=count))
        reordered = values.copy()
        np.testing.assert_equal(select_median(reordered), reordered[count // 2])
        np.testing.assert_equal(np.sort(reordered), np.sort(values))


@pytest.mark.parametrize("count", [0, 1, 5, 300])
@pytest.mark.parametrize("key_count", [1, 3, 500])
def test_sort_by_key_is_a_stable_sort_and_returns_where_each_key_starts(count, key_count):
    keys = np.random.default_rng(count).integers(key_count, size=count)
    order, starts = sort_by_key(keys, key_count)
    assert np.array_equal(order, keys.argsort(kind="stable"))
    assert np.array_equal(starts, np.sort(keys).searchsorted(np.arange(key_count + 1)))
