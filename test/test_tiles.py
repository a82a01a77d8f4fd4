import numpy as np
import pytest

from xfeat_ros.utils.tiles import rank_within_tiles, select_uniformly


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("count", [0, 1, 100, 499, 500, 800])
@pytest.mark.parametrize("score_level_count", [3, 10**6])
def test_the_points_with_the_best_scores_over_tile_rank_are_selected_best_first(seed, count, score_level_count):
    random = np.random.default_rng(seed)
    points = random.uniform(0, 640, (500, 2)).astype(np.float32)
    scores = random.integers(1, score_level_count, 500).astype(np.float32)
    best_first = np.argsort(-scores, kind="stable")
    weights = np.empty(500)
    weights[best_first] = scores[best_first] / rank_within_tiles(points[best_first].astype(float))

    selected = select_uniformly(points, scores, count)
    assert len(set(selected)) == len(selected) == min(count, 500)
    assert np.all(np.diff(scores[selected]) <= 0)
    assert np.sort(weights[selected])[::-1] == pytest.approx(np.sort(weights)[::-1][:count])


def test_scores_of_any_sign_are_sorted_with_ties_in_input_order():
    scores = np.random.default_rng(0).normal(0, 100, 300).round() + 0.5
    assert np.array_equal(select_uniformly(np.zeros((300, 2)), scores, 300), np.argsort(-scores, kind="stable"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_point_that_is_not_finite_has_the_last_rank(dtype):
    points = np.array([[0, np.nan, 0, np.inf, 9], [0, 1, 0, -np.inf, 9]], dtype).T
    assert rank_within_tiles(points).tolist() == [1, 5, 2, 5, 1]
    assert rank_within_tiles(points[1::2]).tolist() == [2, 2]
