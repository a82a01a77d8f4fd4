import math

import pytest

from xfeat_ros.utils.stamps import StampHistory


def create_history(*stamps_s):
    history = StampHistory()
    for stamp_s in stamps_s:
        history.add(round(stamp_s * 1e9))
    return history


@pytest.mark.parametrize(
    ("stamps_s", "stepped_back", "jumped_back", "restarted"),
    [
        ((5, 5, 5, 5), False, False, False),
        ((5, 5.1, 5.3, 5.2), True, False, False),
        ((5, 6, 7, 0), True, True, False),
        ((6, 7, 0, 8), False, False, False),
        ((6, 7, 0, 1), False, False, True),
    ],
)
def test_an_outlier_stamp_is_distinguished_from_a_clock_restart(stamps_s, stepped_back, jumped_back, restarted):
    history = create_history(*stamps_s)
    assert history.has_stepped_back == stepped_back
    assert history.has_jumped_back == jumped_back
    assert history.has_restarted == restarted


def test_the_period_ignores_dropped_frames_and_negative_intervals():
    assert create_history(1, 1, 0).period_ns == math.inf
    assert create_history(1, 1.1, 1.4, 1.5, 0, 0.1).period_ns == 10**8
