"""Detection of a sensor whose clock is far from the camera's."""

import numpy as np
import pytest

from xfeat_ros.io.sensor_clocks import IMU_CLOCK, LiveOffsetDetector, find_recorded_offset_ns, suggest_time_offsets

SECOND_NS = 10**9
START_NS = 1_700_000_000 * SECOND_NS
IMAGE_STAMPS_NS = np.arange(START_NS, START_NS + 100 * SECOND_NS, SECOND_NS // 20)


def make_sample_stamps(start_s, end_s):
    return np.arange(START_NS + round(start_s * 1e9), START_NS + round(end_s * 1e9), SECOND_NS // 100)


@pytest.mark.parametrize("offset_s", [-96 * 86400, -1_700_000_000, 37, -2])
def test_a_recorded_offset_is_measured_despite_a_corrupt_stamp(offset_s):
    sample_stamps_ns = np.sort(np.r_[0, make_sample_stamps(offset_s, offset_s + 100)])
    assert find_recorded_offset_ns(sample_stamps_ns, IMAGE_STAMPS_NS) / 1e9 == pytest.approx(offset_s, abs=0.05)


@pytest.mark.parametrize("span_s", [(0, 100), (0.8, 100.8), (30, 100), (0, 2), (-50, 150), (20, 180)])
def test_a_stream_that_starts_or_ends_at_another_time_has_no_offset(span_s):
    assert find_recorded_offset_ns(make_sample_stamps(*span_s), IMAGE_STAMPS_NS) is None


def test_a_live_offset_is_reported_only_while_it_is_constant_and_large():
    def detect_offset_ns(compute_sample_stamp_ns):
        for stamp_ns in IMAGE_STAMPS_NS[:100].tolist():
            detector.add_stamps(compute_sample_stamp_ns(stamp_ns), stamp_ns)
        return detector.offset_ns

    detector = LiveOffsetDetector()
    assert detect_offset_ns(lambda stamp_ns: stamp_ns + 37 * SECOND_NS) == 37 * SECOND_NS
    assert detect_offset_ns(lambda stamp_ns: stamp_ns - SECOND_NS // 2) is None
    assert detect_offset_ns(lambda stamp_ns: START_NS) is None  # The sensor has stopped.
    assert detect_offset_ns(lambda stamp_ns: (START_NS + stamp_ns) // 2 - 10 * SECOND_NS) is None  # It falls behind.


def test_the_suggested_value_includes_the_offset_that_is_already_set():
    settings = {"imu_time_offset_s": 2.0, "wheel_time_offset_s": 0.0}
    assert IMU_CLOCK.describe_offset(-5 * SECOND_NS, settings).endswith("set imu_time_offset_s to 7.00")
    assert suggest_time_offsets({"imu_clock_offset_s": 0.25}, settings) == {"suggested_imu_time_offset_s": 1.75}
