"""Estimates the body's states from the camera's poses, an IMU and wheel odometry.

The window holds a state for each keyframe, and one at least every `STATE_PERIOD_NS`. A frame is solved against a
summary of it, with the same factors. The frame's state joins the window when the next one needs that.
"""

import math
from collections import deque

import numpy as np

from xfeat_ros.geometry.se3 import from_quaternion, from_rotation_vector, scale_translation, to_quaternion
from xfeat_ros.inertial.factors import (
    BIASES,
    CAMERA_POSITION,
    CAMERA_ROTATION,
    GYROSCOPE,
    IMU_CLOCK,
    LOG_SCALE,
    POSITION,
    ROTATION,
    SHARED_COUNT,
    VELOCITY,
    WHEEL_CLOCK,
    WHEEL_FACTORS,
    WHEEL_ROTATION,
    WHEELS,
)
from xfeat_ros.inertial.imu import Readings
from xfeat_ros.inertial.measurements import (
    Interval,
    VisualPose,
    write_camera_factor,
    write_camera_pose,
)
from xfeat_ros.inertial.posterior import Posterior
from xfeat_ros.inertial.scale import find_scale, is_scale_observable
from xfeat_ros.inertial.sensor_monitor import MONO_WHEEL_SIGMAS, MONO_WHEEL_VALUES, SensorMonitor
from xfeat_ros.inertial.voting import select_sensors
from xfeat_ros.inertial.window import StateWindow
from xfeat_ros.utils.arrays import Array

WINDOW_SIZE = 10
RECENT_STATE_COUNT = 6  # The newest states stay, keyframes or not, so that a sensor can be judged on them.
STATE_PERIOD_NS = 500_000_000
SCALE_PERIOD_NS = 200_000_000  # replaces it while wheels can give a mono map its scale
MAX_FRAME_DELAY_NS = 10**9  # Without frames, states are added this long after their stamps.
MAX_CLOCK_CHANGE_S = 0.003  # beyond which a factor is integrated again
GRAVITY_LIMITS_M_PER_S2 = (5.0, 15.0)
CLOCK_RANDOM_WALK = 1e-4  # s/√s
WHEEL_FACTOR_RANDOM_WALK = 1e-3  # 1/√s
# A keyframe whose solve, or whose predecessors' on average, has this chi-square keeps the camera's whole covariance.
FULL_VARIANCE_COST = 3.0
MIN_VARIANCE_FACTOR = 0.02
COST_SMOOTHING = 0.1
SCALE_DRIFT = 0.003  # of a mono map at each keyframe
MAX_SCALE_SIGMA = 0.1  # Above it, the scale is estimated anew.


class Estimator:
    """For each frame, call `predict` and then `update`. Its world frame is the first keyframe's body frame."""

    def __init__(self, monitor: SensorMonitor, stamp_ns: int, keyframe_id: int, offsets_s: Array) -> None:
        """`offsets_s` (2,) are the first estimates of the IMU's and the wheels' clock offsets."""
        streams, is_metric_map = monitor.streams, monitor.is_metric_map
        self.monitor = monitor
        self.has_scale = is_metric_map  # The camera's positions are used.
        self.has_gravity = False
        self.gravity_problem = ""
        self._streams = streams
        # The drift of a scale that nothing observes. In the window, noise in the Jacobians would move the scale by it.
        self._withheld_scale_variance = 0.0
        self._is_metric_map = is_metric_map
        window = StateWindow.create_initial(stamp_ns, keyframe_id)
        window = window.reset_values(np.array([IMU_CLOCK, WHEEL_CLOCK]), offsets_s)
        if not is_metric_map:
            window = window.reset_values(MONO_WHEEL_VALUES, None, MONO_WHEEL_SIGMAS)
        interval = streams.read_interval(stamp_ns, stamp_ns, window.values, False)
        self._pending: Posterior | None = None  # the latest frame, until it is in the window
        # The stamp and the attributes after each of the last two frames since the keyframe
        self._checkpoints: deque[tuple[int, dict[str, object]]] = deque(maxlen=2)
        self._previous_stamp_ns = stamp_ns
        self._mean_cost = 0.0  # of the latest keyframes
        self._window: StateWindow
        self._newest: Posterior  # the newest state of the window
        self._optimise_window(window, interval)
        self._initialise_gravity(interval.readings)
        self._committed = self._newest
        self.frame: Posterior = self._newest  # `frame` is the latest, even if its stamp was of no use.

    @property
    def world_from_keyframe(self) -> Array:
        return self._newest.window.compute_pose(0)

    @property
    def latest(self) -> Posterior:
        """The state from which the next one is predicted."""
        return self._pending or self._newest

    @property
    def scale(self) -> tuple[float, float] | None:
        """The map's units per metre and its relative standard deviation, or None until it is estimated."""
        if self._is_metric_map or not self.has_scale:
            return (1.0, 0.0) if self._is_metric_map else None
        variance = self._newest.covariance[LOG_SCALE, LOG_SCALE] + self._withheld_scale_variance
        return math.exp(self._window.values[LOG_SCALE]), math.sqrt(variance)

    def predict(self, stamp_ns: int) -> Posterior:
        """Return the body at `stamp_ns` by the IMU and the wheels. Later frames do not depend on this call."""
        if stamp_ns < self.latest.stamp_ns:
            self._restore_checkpoint(stamp_ns)
        is_covered = any(samples.has_reached(stamp_ns - MAX_FRAME_DELAY_NS) for samples in self._streams.buffers)
        while is_covered and stamp_ns - self.latest.stamp_ns > STATE_PERIOD_NS + MAX_FRAME_DELAY_NS:
            posterior = self._solve_state(self.latest, self._read(self.latest, self.latest.stamp_ns + STATE_PERIOD_NS))
            if not posterior.has_rotation:
                break
            self._commit_frame()
            self._pending = self._solve_state(self._newest, posterior.interval)
        return self._solve_state(self.latest, self._read(self.latest, stamp_ns))

    def update(self, prediction: Posterior, visual: VisualPose | None) -> Posterior:
        """Return the frame of `prediction`, with its `visual` pose unless that is None or is outvoted."""
        stamp_ns = prediction.stamp_ns
        interval = prediction.interval
        if pending := self._pending:
            # A state is needed wherever a sensor starts or stops, and where a vote must be reviewed in the window.
            is_scale_due = not self.has_scale and pending.is_used[WHEELS] and visual and visual.has_position
            is_needed = stamp_ns - self._newest.stamp_ns > (SCALE_PERIOD_NS if is_scale_due else STATE_PERIOD_NS)
            if pending.is_used[CAMERA_ROTATION]:
                is_needed |= visual is None or self.monitor.is_second_fault(pending.window.states[-1])
            else:
                is_needed |= pending.is_camera_outvoted and not self._newest.is_camera_outvoted
            long_interval = interval if is_needed else self._read(self._newest, stamp_ns)
            was_available = pending.interval.state["is_available"] | interval.state["is_available"]
            if is_needed or (was_available > long_interval.state["is_available"]).any():
                self._commit_frame()
            else:
                interval = long_interval
        self.frame = self._solve_state(self._newest, interval, visual, prediction)
        if not (interval.readings or interval.wheel_motion):
            interval = self._streams.read_interval(stamp_ns, stamp_ns, self._window.values, False)
        # A stamp that no sample is near, or that is slightly out of order, may be an outlier.
        is_in_order = not 0 <= self.latest.stamp_ns - stamp_ns < MAX_FRAME_DELAY_NS
        if (interval.readings or interval.wheel_motion) and is_in_order:
            for samples in self._streams.buffers:
                samples.discard_distant_samples(min(stamp_ns, self._previous_stamp_ns))
            self._previous_stamp_ns = stamp_ns
            if self.frame.has_rotation:
                self._pending = self.frame
                self._initialise_gravity(interval.readings)
                self._save_checkpoint()
        return self.frame

    def add_keyframe(self, keyframe_id: int, is_origin: bool, keeps_unit: bool) -> None:
        """Make the latest frame the keyframe. `adjust_keyframes` must follow before the next frame.

        If it `is_origin`, its position stays constant. Unless it `keeps_unit`, a mono map needs a new scale.
        """
        self._checkpoints.clear()
        if self.frame is not self._committed:
            self._pending = self.frame
        states = self._pending.window.states if self._pending else self._window.states
        states["keyframe_id"][-1] = keyframe_id
        states["is_origin"][-1] = is_origin
        if not self._pending:
            self._optimise_window(self._window, self._newest.interval)
        if not (keeps_unit or self._is_metric_map):
            self._commit_frame()
            while self.has_scale and len(self._window.states) > 1:
                self._window = self._window.remove_state(0)
            self._forget_scale()
            self._window.states["is_available"][:, CAMERA_POSITION] = False

    def adjust_keyframes(self, map_from_bodies: dict[int, Array]) -> None:
        """Optimise the window, with the poses (4, 4) that bundle adjustment gives the map's keyframes, by their ids."""
        self._commit_frame(map_from_bodies, is_forced=True)
        self._save_checkpoint()

    def _read(self, base: Posterior, stamp_ns: int) -> Interval:
        return self._streams.read_interval(base.stamp_ns, stamp_ns, base.window.values, self.has_gravity)

    def _save_checkpoint(self) -> None:
        self._checkpoints.append((self.latest.stamp_ns, vars(self).copy()))

    def _restore_checkpoint(self, stamp_ns: int) -> None:
        """Return to the last frame before `stamp_ns`, as a later stamp was an outlier or was only predicted."""
        if any(checkpoint_ns < stamp_ns for checkpoint_ns, _ in self._checkpoints):
            while self._checkpoints[-1][0] >= stamp_ns:
                self._checkpoints.pop()
            vars(self).update(self._checkpoints[-1][1])

    def _solve_state(
        self,
        base: Posterior,
        interval: Interval,
        visual: VisualPose | None = None,
        guess: Posterior | None = None,
        is_trusted: Array | None = None,
    ) -> Posterior:
        """Return the state at the end of `interval`, which begins at `base`, by one Gauss-Newton step."""
        summary = base.summary
        table = interval.state.copy()
        state = table[0]
        state["previous"] = len(summary.states) - 1
        state["reference"] = 0 if visual else -1
        if visual:
            write_camera_factor(state, visual)
        state["is_available"] &= self.monitor.can_vote
        has_visual_position = state["is_available"][CAMERA_POSITION]
        state["is_available"][CAMERA_POSITION] &= self.has_scale
        is_trusted = self.monitor.is_trusted if is_trusted is None else is_trusted
        start = guess if guess and guess.has_rotation else base
        state_values = start.window.values[start.window.get_columns(-1)].copy()
        state_values[ROTATION:VELOCITY] = 0
        pose = start.world_from_body
        if visual:
            pose = summary.compute_pose(0) @ scale_translation(1 / (self.scale or (1, 0))[0], visual.keyframe_from_body)
            if state["is_available"][CAMERA_POSITION]:
                state_values[POSITION:ROTATION] = pose[:3, 3]
        elif start is base:
            pose = pose[:3, :3] @ _guess_rotation(table, state["is_available"] & is_trusted)
            state_values[POSITION:ROTATION] += pose @ state_values[VELOCITY:] * state["period_s"]
        state["orientation"] = to_quaternion(pose)

        window = summary.append_state(table, state_values)
        is_used, optimum = select_sensors(
            window, is_trusted, self.monitor.is_imu_verified, visual is not None and visual.is_weak
        )
        if visual and not is_used[CAMERA_ROTATION]:  # An outvoted pose is no good linearisation point.
            posterior = self._solve_state(base, interval, None, guess, is_used)
            posterior.window.states["is_available"][-1, CAMERA_ROTATION] = True
            return posterior
        window.states["is_used"][-1] = is_used
        window.states["is_available"][-1, CAMERA_POSITION] = has_visual_position
        return Posterior(window.apply_step(optimum.step), optimum, interval)

    def _commit_frame(self, map_from_bodies: dict[int, Array] | None = None, is_forced: bool = False) -> None:
        """Add the pending frame to the window, if there is one, and optimise that."""
        window, pending = self._window, self._pending
        if not (pending or is_forced):
            return
        self._pending = None
        if pending:
            self._committed = pending
            if len(window.states) == WINDOW_SIZE:
                window = self._remove_old_state(window)
            table = pending.window.states[-1:].copy()
            table["previous"] = len(window.states) - 1
            table["reference"] = window.keyframe_index if pending.is_used[CAMERA_ROTATION] else -1
            if table["keyframe_id"][0] in (map_from_bodies or ()) and pending.is_used[CAMERA_ROTATION]:
                table["camera_whitening"] /= math.sqrt(self._update_variance_factor(pending))
            window = window.append_state(table, pending.window.values[pending.window.get_columns(-1)])
            window.values[:SHARED_COUNT] = pending.window.values[:SHARED_COUNT]
            window = self.monitor.record_vote(window)
        self._update_factors(window, map_from_bodies or {})
        self._optimise_window(window, (pending or self._newest).interval)
        window = self.monitor.review_sensors(self._window, self._newest.has_imu_position)
        if not self.has_scale and (scaled := find_scale(window)):
            window = scaled
            self.has_scale = True
        if window is not self._window:
            self._optimise_window(window, self._newest.interval)
        if (scale := self.scale) and scale[1] > MAX_SCALE_SIGMA:
            self._forget_scale()

    def _update_variance_factor(self, keyframe: Posterior) -> float:
        """Return the factor on the covariance of the visual pose of `keyframe`, once bundle adjustment has refined it.

        That covariance allows for a poor calibration. The other sensors show how far within it the camera really is.
        """
        if not (keyframe.is_used[GYROSCOPE] or keyframe.is_used[WHEELS]):
            return 1.0
        self._mean_cost += COST_SMOOTHING * (keyframe.optimum.cost - self._mean_cost)
        return min(max(max(keyframe.optimum.cost, self._mean_cost) / FULL_VARIANCE_COST, MIN_VARIANCE_FACTOR), 1.0)

    def _update_factors(self, window: StateWindow, map_from_bodies: dict[int, Array]) -> None:
        """Give the states of `window` the keyframes' adjusted poses, and the samples that have come since."""
        states, values = window.states, window.values
        keyframe_ids = states["keyframe_id"].tolist()
        for index, reference in enumerate(states["reference"].tolist()):
            if reference >= 0 and keyframe_ids[index] in map_from_bodies and keyframe_ids[reference] in map_from_bodies:
                poses = map_from_bodies[keyframe_ids[reference]], map_from_bodies[keyframe_ids[index]]
                write_camera_pose(states[index], np.linalg.solve(*poses))
        imu_changes_s = abs(states["imu_values"][:, -1] - values[IMU_CLOCK]) * states["is_available"][:, GYROSCOPE]
        wheel_changes_s = abs(states["wheel_clock_s"] - values[WHEEL_CLOCK]) * states["is_available"][:, WHEELS]
        is_outdated = np.maximum(imu_changes_s, wheel_changes_s) > MAX_CLOCK_CHANGE_S
        is_outdated[-2:-1] = True  # It may have been extrapolated.
        for index in np.flatnonzero((is_outdated & (states["previous"] >= 0))[:-1]).tolist():
            self._streams.read_again(states[index], values)

    def _optimise_window(self, window: StateWindow, interval: Interval) -> None:
        self._window, optimum = window.optimise()
        summary = self._window.summarise(optimum.system)
        self._newest = Posterior(summary, summary.solve_system(summary.prior), interval)

    def _remove_old_state(self, window: StateWindow) -> StateWindow:
        """Keyframes stay longest, as bundle adjustment still moves them. The shared values drift meanwhile."""
        states = window.states
        index = int((states["keyframe_id"][:-RECENT_STATE_COUNT] >= 0).argmin())
        period_s = states["period_s"] @ (
            (states["previous"] == index) | (np.arange(len(states)) == index) & (states["previous"] >= 0)
        )
        random_walks = np.zeros(SHARED_COUNT)
        random_walks[[IMU_CLOCK, WHEEL_CLOCK]] = CLOCK_RANDOM_WALK
        random_walks[WHEEL_FACTORS + (not self._is_metric_map) : WHEEL_ROTATION] = WHEEL_FACTOR_RANDOM_WALK
        if self._streams.imu:
            imu = self._streams.imu.imu
            random_walks[BIASES:IMU_CLOCK] = np.repeat([imu.gyroscope_random_walk, imu.accelerometer_random_walk], 3)
        variances = period_s * random_walks**2
        if self.has_scale and not self._is_metric_map:
            self._withheld_scale_variance += SCALE_DRIFT**2 * (window.states["keyframe_id"][index] >= 0)
            if is_scale_observable(window):
                variances[LOG_SCALE] = self._withheld_scale_variance
                self._withheld_scale_variance = 0.0
        return window.remove_state(index).add_process_noise(variances)

    def _forget_scale(self) -> None:
        self.has_scale = False
        self._withheld_scale_variance = 0.0
        window = self._window.reset_values(np.array([LOG_SCALE])).reset_values(
            MONO_WHEEL_VALUES, None, MONO_WHEEL_SIGMAS
        )
        window.states["is_used"][:, CAMERA_POSITION] = False
        self._optimise_window(window, self._newest.interval)

    def _initialise_gravity(self, readings: Readings | None) -> None:
        """Take the specific force at the latest state for gravity, unless that is known."""
        if self.has_gravity or readings is None:
            return
        force = readings.at_ends[1, 3:]
        low, high = GRAVITY_LIMITS_M_PER_S2
        if not low < (magnitude := math.hypot(*force)) < high:
            cause = "is in g, not m/s²" if low < 9.81 * magnitude < high else "must be in m/s², with gravity"
            self.gravity_problem = f"linear_acceleration {cause}: its norm is about {magnitude:.0f}"
            return
        self._commit_frame()
        gravity = -self._newest.world_from_body[:3, :3] @ force
        self._optimise_window(self._window.reset_gravity(gravity), self._newest.interval)
        self.has_gravity = True
        self.gravity_problem = ""


def _guess_rotation(table: Array, is_used: Array) -> Array:
    """Return the rotation (3, 3) of the state in `table` (1,) since the previous one, by the groups `is_used` (G,)."""
    if is_used[GYROSCOPE]:
        return from_quaternion(*table["imu_rotation"][0].tolist())
    return from_rotation_vector(table["wheel_motion"][0, 3:] * is_used[WHEELS])
