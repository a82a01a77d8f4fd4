import numpy as np
import pytest

from xfeat_ros.ros.delivery import DeliveryCheck

PERIOD_NS = 33_333_333


def measure_missing_fraction(frame_indices, seed=0):
    check = DeliveryCheck()
    random = np.random.default_rng(seed)
    for frame_index in frame_indices:
        check.add(int((frame_index + random.uniform(-0.1, 0.1)) * PERIOD_NS))
    return check.get_missing_fraction()


@pytest.mark.parametrize("seed", range(3))
def test_burst_losses_are_detected_until_delivery_recovers(seed):
    frame_indices = [index for index in range(300) if index % 20 < 10]
    assert measure_missing_fraction(frame_indices, seed) == pytest.approx(0.5, abs=0.05)
    assert not measure_missing_fraction([*frame_indices, *range(300, 410)], seed)


@pytest.mark.parametrize("lost_fraction", [0.2, 0.4, 0.67, 0.85])
def test_random_losses_are_detected(lost_fraction):
    assert measure_missing_fraction(np.flatnonzero(np.random.default_rng(0).random(1000) > lost_fraction))


@pytest.mark.parametrize(
    "frame_indices", [range(200), range(0, 2000, 10), [*range(50), *range(75, 120)], [*range(40)] * 3]
)
def test_a_slow_camera_a_restart_and_a_looping_bag_do_not_count_as_losses(frame_indices):
    assert not measure_missing_fraction(frame_indices)
