"""The tracker: one image in, one result out."""

from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from xfeat_ros.depth.measurements import DepthMeasurements, Depths
from xfeat_ros.estimation.body_state import (
    BodyState,
    Prediction,
    apply_auxiliary_prediction,
    extrapolate_lost_motion,
    predict_state,
    update_state,
)
from xfeat_ros.estimation.two_view import MIN_INLIERS
from xfeat_ros.features.extractor import Extractor
from xfeat_ros.features.frame import Frame
from xfeat_ros.geometry.camera import Camera
from xfeat_ros.geometry.rig import CameraRig
from xfeat_ros.inertial.imu import Imu
from xfeat_ros.mapping.insertion import insert_keyframe
from xfeat_ros.mapping.keyframe import Keyframe
from xfeat_ros.mapping.local_map import MAX_MISS_COUNT, LocalMap
from xfeat_ros.mapping.mapper import Mapper
from xfeat_ros.mapping.snapshot import MapSnapshot, take_snapshot
from xfeat_ros.matching.feature_matcher import FeatureMatcher
from xfeat_ros.tracking.auxiliary_sensors import AuxiliarySensors
from xfeat_ros.tracking.depth_check import DepthCheck
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.keyframe_policy import needs_keyframe
from xfeat_ros.tracking.keyframe_tracking import KeyframeTracker
from xfeat_ros.tracking.mode_selection import ModeSelector
from xfeat_ros.tracking.new_keyframe import build_insertion
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.relocalisation import Relocaliser, shows_only_noise
from xfeat_ros.tracking.result import PredictedState, State, TrackResult
from xfeat_ros.tracking.result_builder import Solution, build_result, compute_implied_depths
from xfeat_ros.tracking.sensor import SENSOR_SETTINGS, Sensor, TrackerInput
from xfeat_ros.tracking.state_machine import Phase, StateMachine, TrackingStatus
from xfeat_ros.tracking.tracks import continue_tracks, update_keyframe
from xfeat_ros.utils.arrays import Array
from xfeat_ros.utils.config import TrackerConfig
from xfeat_ros.utils.jit import load_kernels
from xfeat_ros.utils.stamps import StampHistory, validate_stamp
from xfeat_ros.utils.stopwatch import Stopwatch


class Tracker:
    """Matches each frame against a keyframe and estimates the camera's motion. Use it from one thread at a time.

    Without a `camera` it gives features and matches, but no pose. With an `imu`, it takes `add_imu`.
    """

    def __init__(self, camera: Camera | None, config: TrackerConfig | None = None, imu: Imu | None = None) -> None:
        self._config = config or TrackerConfig()
        self._stopwatch = Stopwatch()
        self._extractor = Extractor(self._config)
        self._matcher = FeatureMatcher(self._extractor, self._stopwatch)
        self._auxiliary_sensors = AuxiliarySensors(imu)
        self._auxiliary_sensors.output.is_planar = self._config.planar
        self._sensor = Sensor(None, self._config)
        self._stamps = StampHistory()
        self._state_machine = StateMachine()
        self._mode_selector = ModeSelector()
        self._relocaliser = Relocaliser()
        self._depth_check = DepthCheck()
        self._mapper = Mapper()
        self._state = BodyState(0, np.eye(4), np.zeros(6))
        self._next_metric_origin = np.eye(4)  # the last metric pose that was published
        self._frame_count = 0
        self._keypoint_count = 0
        self.camera = camera

    def track(self, image: Array, stamp_ns: int, right: Array | None = None, depth: Array | None = None) -> TrackResult:
        """Track a grey, BGR or BGRA image, with the `right` image or the `depth` in metres if the sensor has one.

        Unusable input raises `InputError` and changes nothing. After any other exception a new segment starts.
        """
        load_kernels()
        self._stopwatch.restart()
        tracker_input = self._sensor.read_input(image, stamp_ns, right, depth)
        try:
            self._check_continuity(tracker_input)
            result = self._track_frame(tracker_input)
            self._frame_count += 1
            if self._config.threads == 1:
                self._apply_map_update()
        except BaseException:  # The map may now lack a keyframe that was published, so the segment cannot continue.
            self._reset_map(Reason.EXCEPTION)
            raise
        self._stopwatch.start_stage("pose")
        return result

    def _track_frame(self, tracker_input: TrackerInput) -> TrackResult:
        frame = self._extract_frame(tracker_input, self._mode_selector.get_mode(self._config))
        self._apply_map_update()
        local_map = self._mapper.local_map
        has_map = self._state_machine.phase is not Phase.NO_MAP
        auxiliary = self._auxiliary_sensors.predict_pose(
            frame.stamp_ns, local_map if has_map and local_map.rig else None
        )
        prediction = predict_state(self._state, frame.stamp_ns, auxiliary)
        if not has_map:
            reason = Reason.BLANK if frame.image.is_blank else Reason.FEW_FEATURES
            return self._start_map(tracker_input, frame, prediction) or self._report_loss(tracker_input, frame, reason)

        # Track the frame against the keyframe. If that fails, relocalise it, and then give up the frame or the map.
        keyframe_tracker = KeyframeTracker(self._matcher, local_map, prediction)
        estimate = keyframe_tracker.track_frame(local_map.keyframes[-1], frame, self._relocaliser.is_searching)
        if not estimate.inlier_count and (empty_reason := self._detect_empty_image(frame)):
            return self._report_loss(tracker_input, frame, empty_reason, estimate)
        if self._config.mode == "auto":
            estimate = self._retry_semi_densely(tracker_input, estimate, keyframe_tracker)
        if estimate.failure:
            estimate = self._relocalise(tracker_input, estimate, keyframe_tracker) or estimate
        estimate = self._auxiliary_sensors.verify_estimate(estimate)
        if estimate.failure:
            if self._state_machine.should_discard_map(estimate) and (
                result := self._start_map(tracker_input, estimate.frame, prediction, estimate)
            ):
                return result
            return self._report_loss(tracker_input, estimate.frame, estimate.failure, estimate)

        # The frame is tracked. It moves the body, and it may become the keyframe.
        self._relocaliser.end_search()
        status = self._state_machine.on_tracked(estimate, tracker_input.is_metric)
        static_counts = update_keyframe(estimate)
        continue_tracks(estimate)
        self._update_state(estimate, prediction)
        measure_depths = partial(self._measure_depths, tracker_input)
        if not (
            self._auxiliary_sensors.changes_unit or needs_keyframe(estimate, local_map, self._config, measure_depths)
        ):
            return self._build_result(tracker_input, estimate.frame, status, estimate)
        measurements = self._depth_check.filter_depths(measure_depths(estimate.frame), estimate, local_map)
        insertion = build_insertion(
            estimate.frame, self._state, measurements, static_counts, local_map, estimate, self._depth_check.scale_sigma
        )
        result = self._build_result(tracker_input, estimate.frame, status, estimate, insertion.keyframe)
        self._mapper.submit_keyframe(insertion)
        return result

    def add_imu(self, stamp_ns: int, angular_velocity: ArrayLike, linear_acceleration: ArrayLike) -> None:
        """Add one sample as in `sensor_msgs/Imu`, in the IMU's frame. Add those up to a frame before tracking it."""
        self._auxiliary_sensors.add_imu(stamp_ns, angular_velocity, linear_acceleration)

    def add_odometry(self, stamp_ns: int, odom_from_camera: ArrayLike) -> None:
        """Add the pose (4, 4) of the camera's optical frame by the robot's own odometry, before the frame."""
        self._auxiliary_sensors.add_odometry(stamp_ns, odom_from_camera)

    def predict_state(self, stamp_ns: int) -> PredictedState | None:
        """Return the camera at `stamp_ns`, from the latest frame on, by the IMU and the wheels.

        It is None unless the results are metric, and the samples reach to within 0.1 s of `stamp_ns`.
        """
        return self._auxiliary_sensors.predict_state(validate_stamp(stamp_ns))

    def forget_odometry(self) -> None:
        """Continue without wheel odometry until more is added."""
        if self._auxiliary_sensors.has_odometry:
            self._end_scaled_segment()
            self._auxiliary_sensors.forget_odometry()

    def has_samples(self, stamp_ns: int) -> tuple[bool, bool]:
        """Return whether the IMU, and the wheel odometry, have every sample that a frame at `stamp_ns` can use."""
        return self._auxiliary_sensors.has_samples(stamp_ns)

    @property
    def imu(self) -> Imu | None:
        """Setting another one discards the samples and all that was estimated from them."""
        return self._auxiliary_sensors.imu

    @imu.setter
    def imu(self, imu: Imu | None) -> None:
        if imu is not self.imu:
            self._end_scaled_segment()
            self._auxiliary_sensors.set_imu(imu)

    @property
    def config(self) -> TrackerConfig:
        return self._config

    @property
    def backend(self) -> str:
        """The inference engine and the precision in use."""
        return self._extractor.network.engine_name

    @property
    def camera(self) -> Camera | None:
        """The calibration. Setting a different one starts a new segment."""
        return self._sensor.camera

    @camera.setter
    def camera(self, camera: Camera | None) -> None:
        if camera != self.camera:
            sensor = Sensor(camera, self._config)
            if camera is not None:
                load_kernels()
                self._extractor.warm_up(camera.width, camera.height)
            self._sensor = sensor
            self._reset_map(Reason.NEW_CALIBRATION)

    def configure(self, config: TrackerConfig) -> None:
        """Change the settings between two frames. If that raises, the old ones remain."""
        sensor = Sensor(self.camera, config)
        extractor = Extractor(config, self._extractor)
        matcher = FeatureMatcher(extractor, self._stopwatch)
        if self.camera is not None:
            extractor.warm_up(self.camera.width, self.camera.height)
        if any(getattr(config, name) != getattr(self._config, name) for name in SENSOR_SETTINGS):
            self._sensor = sensor
            self._reset_map(Reason.NEW_SETTINGS)
        self._config = config
        self._auxiliary_sensors.output.is_planar = config.planar
        self._extractor = extractor
        self._matcher = matcher

    def landmarks(self, wait: bool = True) -> Array:
        """Return the local map's points (L, 3), in the frame and the unit of `TrackResult.pose`.

        Without `wait`, a keyframe that is still being inserted is not included.
        """
        if (local_map := self._get_local_map(wait)) is None:
            return np.empty((0, 3))
        _, positions = local_map.compute_positions(local_map.landmarks["miss_count"] < MAX_MISS_COUNT)
        return self._auxiliary_sensors.output.convert_positions(
            positions, local_map, self._auxiliary_sensors.metres_per_unit
        )

    def snapshot(self) -> MapSnapshot | None:
        """Return the local map after its latest bundle adjustment, in its own frame and unit, or None."""
        if (local_map := self._get_local_map(wait=True)) is None:
            return None
        return take_snapshot(local_map, 1.0 if local_map.is_metric else self._auxiliary_sensors.metres_per_unit)

    def reset(self) -> None:
        """Discard the map and the online calibration. The next usable frame starts a new segment."""
        self._reset_map(Reason.RESET)

    def _get_local_map(self, wait: bool) -> LocalMap | None:
        """Return the current segment's map, if it has a camera."""
        try:
            if wait:
                self._apply_map_update()
        except BaseException:
            self._reset_map(Reason.EXCEPTION)
            raise
        local_map = self._mapper.local_map
        return local_map if local_map.rig and self._state_machine.phase is not Phase.NO_MAP else None

    def _reset_map(self, reason: Reason) -> None:
        self._mapper = Mapper()
        self._end_segment(reason)

    def _end_scaled_segment(self) -> None:
        """End the segment if its scale comes from the IMU or the wheels, which are about to change."""
        if self._auxiliary_sensors.output.gives_scale:
            self._end_segment(Reason.SCALE_UNKNOWN)

    def _end_segment(self, reason: Reason) -> None:
        self._state_machine.reset(reason)
        self._stamps = StampHistory()
        if reason is not Reason.RESET:  # The IMU and the wheels carry the heading into the next map.
            self._auxiliary_sensors.restart(has_clock_jumped=reason is Reason.STAMPS_JUMPED_BACK)

    # The steps of a frame, in their order.

    def _check_continuity(self, tracker_input: TrackerInput) -> None:
        """End the segment if the clock or the image size has changed."""
        self._stamps.add(tracker_input.stamp_ns)
        has_map = self._state_machine.phase is not Phase.NO_MAP
        if self._stamps.has_restarted:
            self._end_segment(Reason.STAMPS_JUMPED_BACK)
        elif has_map and self._mapper.local_map.keyframes[-1].frame.image.size != tracker_input.image.size:
            self._end_segment(Reason.NEW_IMAGE_SIZE)
        self._relocaliser.budget.refill_retries(tracker_input.stamp_ns)

    def _extract_frame(self, tracker_input: TrackerInput, mode: str, is_recovery: bool = False) -> Frame:
        self._stopwatch.start_stage("extract")
        image = tracker_input.image
        features = self._extractor.extract_for_recovery(image) if is_recovery else self._extractor.extract(image, mode)
        self._stopwatch.start_stage("pose")
        first_id = self._keypoint_count
        self._keypoint_count += features.scores.size
        track_ids = np.arange(first_id, self._keypoint_count, dtype=np.uint64)
        return Frame(image, features, self._frame_count, tracker_input.stamp_ns, track_ids, first_id)

    def _apply_map_update(self) -> None:
        """Wait for the mapper. Its keyframe is the latest tracked frame, so the body takes its adjusted pose."""
        if self._mapper.wait_for_update() and self._mapper.local_map.rig:
            self._state = self._state._replace(
                odom_from_body=self._mapper.local_map.keyframe_table["odom_from_body"][-1].copy()
            )
            self._auxiliary_sensors.adjust_keyframes(self._mapper.local_map)

    def _start_map(
        self, tracker_input: TrackerInput, frame: Frame, prediction: Prediction, failed: Estimate | None = None
    ) -> TrackResult | None:
        """Start a segment at `frame`, whose estimate in the old map has `failed`, if there is one.

        Return None if it has too few features or, after a loss, if the new map cannot track the previous frame.
        """
        if len(frame.features) < MIN_INLIERS:
            return None
        # Metric odometry continues from its last pose. A new mono map has another unit of length, so it cannot.
        origin = self._next_metric_origin if tracker_input.is_metric else np.eye(4)
        if failed and tracker_input.is_metric and not prediction.auxiliary:
            origin = origin @ extrapolate_lost_motion(prediction)
        state = BodyState(frame.stamp_ns, origin, np.zeros(6))
        rig = CameraRig.from_camera(tracker_input.camera) if tracker_input.camera else None
        empty_map = LocalMap(rig, tracker_input.is_metric, self._mapper.local_map.calibration)
        static_counts = update_keyframe(failed) if failed and failed.inlier_count else 0
        insertion = build_insertion(frame, state, self._measure_depths(tracker_input, frame), static_counts, empty_map)
        local_map = insert_keyframe(empty_map, insertion)
        if failed and not failed.invalidates_map and (previous := self._state_machine.last_lost_frame):
            keyframe_tracker = KeyframeTracker(self._matcher, local_map, predict_state(state, previous.stamp_ns))
            if not self._state_machine.confirm_new_map(keyframe_tracker.search_frame(insertion.keyframe, previous)):
                return None
        self._mapper.local_map = local_map
        self._state = state
        self._depth_check = DepthCheck()
        self._relocaliser.end_search()
        status = self._state_machine.on_new_map(frame, failed)
        return self._build_result(tracker_input, frame, status, None, insertion.keyframe)

    def _detect_empty_image(self, frame: Frame) -> Reason | None:
        """Return why `frame` shows no scene, or None if it may show one."""
        if frame.image.is_blank:
            return Reason.BLANK
        previous = self._state_machine.last_lost_frame
        return Reason.NOISE if previous and shows_only_noise(frame, previous, self._matcher) else None

    def _retry_semi_densely(
        self, tracker_input: TrackerInput, estimate: Estimate, keyframe_tracker: KeyframeTracker
    ) -> Estimate:
        def track_cells() -> Estimate:
            frame = self._extract_frame(tracker_input, "semi_dense")
            return keyframe_tracker.track_frame(estimate.keyframe, frame, self._relocaliser.is_searching)

        return self._mode_selector.select_estimate(estimate, self._config, track_cells)

    def _relocalise(
        self, tracker_input: TrackerInput, failed: Estimate, keyframe_tracker: KeyframeTracker
    ) -> Estimate | None:
        # After a step back in time the next frame may start a segment, and a costly search would only delay that.
        if failed.failure is Reason.CONTRADICTS_MAP or self._stamps.has_stepped_back:
            return None
        first_index = self._auxiliary_sensors.output.segment_start
        keyframes = [keyframe for keyframe in self._mapper.local_map.keyframes if keyframe.frame.index >= first_index]
        extract_cells = cache(partial(self._extract_frame, tracker_input, "semi_dense", is_recovery=True))
        return self._relocaliser.relocalise(
            failed.frame, keyframes[::-1], keyframe_tracker, self._config, extract_cells
        )

    def _report_loss(
        self, tracker_input: TrackerInput, frame: Frame, reason: Reason, failed: Estimate | None = None
    ) -> TrackResult:
        status = self._state_machine.on_lost(frame, reason)
        return self._build_result(tracker_input, frame, status, failed and failed.reject(reason))

    def _update_state(self, estimate: Estimate, prediction: Prediction) -> None:
        local_map, frame, pose = self._mapper.local_map, estimate.frame, estimate.pose
        if pose is None or local_map.rig is None:
            return
        odom_from_keyframe = local_map.odom_from_cameras[local_map.keyframes.index(estimate.keyframe)]
        odom_from_body = (
            odom_from_keyframe @ pose.keyframe_from_camera @ local_map.rig.cameras_from_body[frame.camera_index]
        )
        if not (pose.has_direction or pose.has_scale):
            odom_from_body[:3, 3] = apply_auxiliary_prediction(self._state.odom_from_body, prediction.auxiliary)[:3, 3]
        self._state = update_state(prediction, odom_from_body, pose.has_scale)
        if frame.index == local_map.keyframes[-1].frame.index + 1 and not prediction.has_gyroscope:
            self._mapper.update_angular_velocity(self._state.twist[3:])

    def _measure_depths(self, tracker_input: TrackerInput, frame: Frame) -> DepthMeasurements:
        offset_px = self._mapper.local_map.calibration.parameters[0]
        return tracker_input.measure_depths(frame, offset_px, self._extractor.workers)

    def _build_result(
        self,
        tracker_input: TrackerInput,
        frame: Frame,
        status: TrackingStatus,
        estimate: Estimate | None,
        keyframe: Keyframe | None = None,
    ) -> TrackResult:
        """Return the result of `frame`, which has become `keyframe` if that is given."""
        state, reason = status if tracker_input.camera else (State.UNCALIBRATED, Reason.NO_CALIBRATION)
        relative = estimate.pose if estimate else None
        relative_pose, covariance = relative.to_published() if relative else (None, None)
        visual_solution = Solution(
            state,
            reason,
            self._state_machine.segment,
            is_keyframe=keyframe is not None,
            is_metric=tracker_input.is_metric,
            pose=self._state.odom_from_body if tracker_input.camera and state is not State.LOST else None,
            relative_pose=relative_pose,
            covariance=covariance,
            unit_translation=relative is not None and relative.is_direction_only,
        )
        solution = self._auxiliary_sensors.fuse_solution(visual_solution, frame)
        if tracker_input.is_metric and solution.pose is not None:
            self._next_metric_origin = solution.pose
        return build_result(
            frame,
            estimate,
            solution,
            keyframe.published_depths if keyframe else self._get_frame_depths(tracker_input, frame, estimate),
            self._depth_check.describe_problem(tracker_input),
            self._mapper.local_map.calibration,
            self._config.sensor,
            self._stopwatch.timings_ms,
        )

    def _get_frame_depths(self, tracker_input: TrackerInput, frame: Frame, estimate: Estimate | None) -> Depths | None:
        """Return the depths of a frame that is no keyframe: measured if that is cheap and valid, or else implied."""
        if not tracker_input.is_metric:
            return None
        if tracker_input.depth_source and tracker_input.depth_source.is_cheap and not self._depth_check.is_rejecting:
            rays, inverse_depths, sigmas, _, right_points = self._measure_depths(tracker_input, frame)
            return Depths.from_rays(rays, inverse_depths, sigmas, right_points)
        return compute_implied_depths(frame, estimate)
