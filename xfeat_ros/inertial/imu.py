"""An IMU's description, and its samples between two stamps."""

import math
from dataclasses import dataclass

import numpy as np

from xfeat_ros.geometry.se3 import validate_transform
from xfeat_ros.inertial.samples import SampleBuffer
from xfeat_ros.utils.arrays import Array, Double1D, Double2D
from xfeat_ros.utils.errors import InputError
from xfeat_ros.utils.jit import kernel, subroutine

MAX_GAP_S = 0.1  # between two samples, or from the last one to the frame
MEAN_TIMES_S = np.linspace(-0.02, 0, 9)  # The reading at a frame is the mean over these, which filters vibration.
MAX_READING = 1e4  # A larger value is corrupt.
# A sensor with noise has frozen if all its values repeat for this many samples, and for this long.
FROZEN_SAMPLE_COUNT = 5
FROZEN_PERIOD_S = 0.04
NOISY_REVERSAL_COUNT = 20  # of the angular velocity's trend. A simulator without noise has few in an interval.
# An axis is saturated if it repeats its maximum magnitude so far, above these, while another axis changes.
MIN_RANGES = np.repeat([0.3, 15.0], 3)  # rad/s and m/s²


@dataclass(frozen=True, eq=False)
class Imu:
    """An IMU's extrinsics and noise. The defaults are those of a consumer sensor on a running robot."""

    camera_from_imu: Array  # (4, 4) from the IMU's frame to the (left) camera's optical frame
    gyroscope_noise_density: float = 5e-4  # rad/s/√Hz
    accelerometer_noise_density: float = 1e-2  # m/s²/√Hz
    gyroscope_random_walk: float = 5e-5  # rad/s²/√Hz
    accelerometer_random_walk: float = 3e-3  # m/s³/√Hz

    def __post_init__(self) -> None:
        object.__setattr__(self, "camera_from_imu", validate_transform(self.camera_from_imu, "camera_from_imu"))
        for name, value in vars(self).items():
            if name != "camera_from_imu" and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} must be a positive number, not {value!r}")


@dataclass(frozen=True)
class Readings:
    """Angular velocity and specific force along the camera's axes, over N steps from one stamp to another."""

    steps_s: Array  # (N,)
    values: Array  # (N, 6) in the middle of each step
    at_ends: Array  # (2, 6) at the two stamps


class ImuStream:
    def __init__(self, imu: Imu) -> None:
        self.imu = imu
        self.samples = SampleBuffer((6,))
        self._max_magnitudes = np.zeros(6)
        self._has_noise = False
        self._to_camera = np.kron(np.eye(2), imu.camera_from_imu[:3, :3].T)

    def read(self, start_ns: int, end_ns: int) -> tuple[Readings | None, str]:
        """Return (the readings between two stamps on the IMU's clock or None, the samples' problem if any)."""
        times_s, values = self.samples.get_interval(start_ns, end_ns, round(1e9 * MAX_GAP_S))
        if not len(values):
            return None, self.samples.describe_gap(end_ns)
        problem = ""
        is_usable, is_frozen, reversal_count = _inspect_samples(times_s, values)
        self._has_noise |= reversal_count >= NOISY_REVERSAL_COUNT
        if not is_usable.all():
            times_s, values = times_s[is_usable], values[is_usable]
            problem = f"samples are all zero, are not finite, or exceed {MAX_READING:g}"
            if not len(values):
                return None, problem
        if is_frozen and self._has_noise:
            return None, "its readings repeat exactly: the driver has frozen"
        if _is_saturated(values, self._max_magnitudes):
            return None, "it is saturated"
        steps_s, resampled = _resample_readings(times_s, values, (end_ns - start_ns) / 1e9)
        if steps_s.max() > MAX_GAP_S:
            return None, problem or self.samples.describe_gap(end_ns)
        resampled = resampled @ self._to_camera
        return Readings(steps_s, resampled[:-2], resampled[-2:]), problem

    def integrate_rates(self, start_ns: int, end_ns: int) -> tuple[Array, Array]:
        """Return (times in seconds after `start_ns` (N,), the angular velocity's integral (N, 3) up to each)."""
        times_s, values = self.samples.get_interval(start_ns, end_ns, 0)
        rates = np.nan_to_num(values @ self._to_camera[:, :3], posinf=0, neginf=0)
        return times_s[1:], np.cumsum((rates[1:] + rates[:-1]) / 2 * np.diff(times_s)[:, None], axis=0)


@kernel
def _inspect_samples(times_s: Double1D, values: Double2D) -> tuple[Array, bool, int]:
    """Return (which of `values` (N, 6) are usable, whether they repeat as if frozen, their count of reversals)."""
    is_usable = np.empty(len(values), np.bool_)
    is_frozen = False
    reversal_count = first_equal = 0
    for i in range(len(values)):
        magnitude = 0.0
        for k in range(6):
            magnitude += abs(values[i, k])
            if values[i, k] != values[first_equal, k]:
                first_equal = i
            if i > 1 and k < 3:
                change, previous_change = values[i, k] - values[i - 1, k], values[i - 1, k] - values[i - 2, k]
                reversal_count += change * previous_change < -1e-12
        is_usable[i] = 0 < magnitude < MAX_READING
        if is_usable[i] and i - first_equal >= FROZEN_SAMPLE_COUNT:
            is_frozen |= times_s[i] - times_s[first_equal] >= FROZEN_PERIOD_S
    return is_usable, is_frozen, reversal_count


@kernel
def _is_saturated(values: Double2D, max_magnitudes: Double1D) -> bool:
    """Return True if an axis of `values` (N, 6) is saturated. Update `max_magnitudes` (6,) in place."""
    is_saturated = False
    for axis in range(6):
        for i in range(len(values)):
            max_magnitudes[axis] = max(max_magnitudes[axis], abs(values[i, axis]))
        repeat_count = 0
        first_axis = axis // 3 * 3
        for i in range(1, len(values)):
            is_repeated = abs(values[i, axis]) == abs(values[i - 1, axis]) == max_magnitudes[axis] > MIN_RANGES[axis]
            change = 0.0
            for other in range(first_axis, first_axis + 3):
                change += abs(values[i, other] - values[i - 1, other])
            repeat_count += is_repeated and change > 1e-6
        is_saturated |= repeat_count > 1
    return is_saturated


@subroutine
def _add_interpolated(times_s: Array, values: Array, at_s: float, weight: float, total: Array) -> None:
    """Add `weight` times the reading at `at_s` to `total` (6,). Outside `times_s` that is the nearest sample."""
    after = min(int(np.searchsorted(times_s, at_s)), len(times_s) - 1)
    before = max(after - 1, 0)
    fraction = min((at_s - times_s[before]) / (times_s[after] - times_s[before]), 1.0) if after else 0.0
    for k in range(6):
        total[k] += weight * (values[before, k] + fraction * (values[after, k] - values[before, k]))


@kernel
def _resample_readings(times_s: Double1D, values: Double2D, period_s: float) -> tuple[Array, Array]:
    """Return the N intervals between samples, and readings (N + 2, 6): at their midpoints, then at the two stamps."""
    steps_s = np.empty(len(times_s) + 1)
    resampled = np.zeros((len(times_s) + 3, 6))
    count = 0
    start_s = 0.0
    for i in range(len(times_s) + 1):
        if i == len(times_s) or 0 < times_s[i] < period_s:
            end_s = period_s if i == len(times_s) else times_s[i]
            _add_interpolated(times_s, values, (start_s + end_s) / 2, 1.0, resampled[count])
            steps_s[count] = end_s - start_s
            count += 1
            start_s = end_s
    for time_s in MEAN_TIMES_S:
        _add_interpolated(times_s, values, time_s, 1 / len(MEAN_TIMES_S), resampled[count])
        _add_interpolated(times_s, values, period_s + time_s, 1 / len(MEAN_TIMES_S), resampled[count + 1])
    return steps_s[:count], resampled[: count + 2]
