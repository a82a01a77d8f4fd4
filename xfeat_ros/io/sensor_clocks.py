"""The offsets between the camera's clock and those of the IMU and the wheel odometry."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from xfeat_ros.io.calibration import ImuCalibration
from xfeat_ros.utils.arrays import Array

MAX_ESTIMATED_OFFSET_NS = 10**9  # The tracker estimates an offset up to this. A larger one needs its parameter.
MAX_OFFSET_VARIATION_NS = 500_000_000  # A clock offset is constant, unlike the lag of a queue or of a stopped sensor.
MIN_OFFSET_DURATION_NS = 10**9  # of the images' stamps, before a live offset is reported
END_QUANTILES = (0.02, 0.98)  # The start and the end of a recorded stream, without single corrupt stamps.


class SensorClock(NamedTuple):
    sensor_name: str
    parameter_name: str  # Its value is added to the sensor's stamps.
    estimate_name: str  # in `Aiding.to_dict`: how far those stamps are still ahead of the camera's

    def describe_offset(self, offset_ns: int, settings: Mapping[str, Any]) -> str:
        """Return the problem for stamps that are `offset_ns` ahead of the images', after the offset in `settings`."""
        return (
            f"its stamps are about {abs(offset_ns) / 1e9:.2f} s {'ahead of' if offset_ns > 0 else 'behind'} the "
            f"images'. Synchronise the clocks, or set {self.parameter_name} to "
            f"{settings[self.parameter_name] - offset_ns / 1e9:.2f}"
        )


IMU_CLOCK = SensorClock("IMU", "imu_time_offset_s", "imu_clock_offset_s")
WHEEL_CLOCK = SensorClock("Wheel odometry", "wheel_time_offset_s", "wheel_clock_offset_s")


def compute_imu_offset_ns(imu_time_offset_s: float, calibration: ImuCalibration | None) -> int:
    """Return what converts the IMU's stamps to the camera's clock: the parameter plus the calibration's time shift."""
    return round(1e9 * imu_time_offset_s) + (calibration.time_offset_ns if calibration else 0)


def suggest_time_offsets(estimates: Mapping[str, float], settings: Mapping[str, Any]) -> dict[str, float]:
    """Return the parameter values that would cancel the clock offsets in `estimates`, as `suggested_<parameter>`."""
    return {
        f"suggested_{clock.parameter_name}": settings[clock.parameter_name] - estimates[clock.estimate_name]
        for clock in (IMU_CLOCK, WHEEL_CLOCK)
        if clock.estimate_name in estimates
    }


def find_recorded_offset_ns(sample_stamps_ns: Array, image_stamps_ns: Array) -> int | None:
    """Return how far sorted `sample_stamps_ns` (N,) are ahead of `image_stamps_ns` (M,), if too far to be estimated.

    That is so if no image has a sample near it, or if the streams' starts and ends differ by the same large offset.
    """
    if not (len(sample_stamps_ns) and len(image_stamps_ns)):
        return None
    sample_ends_ns, image_ends_ns = (
        np.quantile(stamps_ns, END_QUANTILES) for stamps_ns in (sample_stamps_ns, image_stamps_ns)
    )
    start_offset_ns, end_offset_ns = sample_ends_ns - image_ends_ns
    is_disjoint = np.array_equal(
        np.searchsorted(sample_stamps_ns, image_stamps_ns - MAX_ESTIMATED_OFFSET_NS),
        np.searchsorted(sample_stamps_ns, image_stamps_ns + MAX_ESTIMATED_OFFSET_NS),
    )
    is_constant = abs(end_offset_ns - start_offset_ns) < MAX_OFFSET_VARIATION_NS
    is_shifted = is_constant and min(abs(start_offset_ns), abs(end_offset_ns)) > MAX_ESTIMATED_OFFSET_NS
    return round(start_offset_ns) if is_disjoint or is_shifted else None


class LiveOffsetDetector:
    """Detects a constant offset, too large to be estimated, between the stamps that arrive on two live streams."""

    def __init__(self) -> None:
        self.offset_ns: int | None = None  # how far the samples are ahead of the images, while that is detected
        self._candidate_ns = 0
        self._candidate_start_ns = 0  # the image stamp since which the offset has been near `_candidate_ns`
        self._last_stamps_ns = (0, 0)

    def add_stamps(self, sample_stamp_ns: int, image_stamp_ns: int) -> None:
        """Compare the latest stamp of each stream, if both have changed since the last comparison."""
        if sample_stamp_ns == self._last_stamps_ns[0] or image_stamp_ns == self._last_stamps_ns[1]:
            return
        self._last_stamps_ns = sample_stamp_ns, image_stamp_ns
        offset_ns = sample_stamp_ns - image_stamp_ns
        if abs(offset_ns - self._candidate_ns) > MAX_OFFSET_VARIATION_NS:
            self._candidate_ns = offset_ns
            self._candidate_start_ns = image_stamp_ns
        is_constant = abs(image_stamp_ns - self._candidate_start_ns) >= MIN_OFFSET_DURATION_NS
        is_large = min(abs(offset_ns), abs(self._candidate_ns)) > MAX_ESTIMATED_OFFSET_NS
        self.offset_ns = self._candidate_ns if is_constant and is_large else None
