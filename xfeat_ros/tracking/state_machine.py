"""The tracker's state machine.

    NO_MAP --> NEW_MAP --> TRACKING --> RECENTLY_LOST --> LOST

| From          | On                                                      | To            |
|---------------|---------------------------------------------------------|---------------|
| any           | a reset, or another camera, image size or clock         | NO_MAP        |
| NO_MAP        | a frame with enough features, which starts a segment    | NEW_MAP       |
| any other     | a frame that is tracked or relocalised                  | TRACKING      |
| NEW_MAP       | a lost frame                                            | LOST          |
| TRACKING      | a lost frame                                            | RECENTLY_LOST |
| RECENTLY_LOST | a blank frame, or the timeout                           | LOST          |
| LOST          | two successive frames that match: a new segment starts  | NEW_MAP       |

The map is kept in both lost phases, and each frame tries to relocalise in it. They differ in what happens if another
scene can be tracked. RECENTLY_LOST ignores it, as it may only be passing in front of the old one.
`should_discard_map` and `_get_phase_after_loss` have the cases in which the timeout is shorter or longer.
"""

from enum import Enum, auto

from xfeat_ros.features.frame import Frame
from xfeat_ros.tracking.estimate import Estimate
from xfeat_ros.tracking.reasons import Reason
from xfeat_ros.tracking.result import State

# RECENTLY_LOST lasts until the first of these has passed.
TIMEOUT_FRAMES = 10
TIMEOUT_NS = 500_000_000
# It lasts longer after a moving object has hidden the scene. While that object is recognised, only frames count.
MOVING_OBJECT_TIMEOUT_FRAMES = 240
MOVING_OBJECT_TIMEOUT_NS = 4_000_000_000
# A map that was started during a loss may be of what blocked the view. Until it is this old, it is not waited for.
MIN_MAP_AGE_FRAMES = 90

TrackingStatus = tuple[State, Reason | None]


class Phase(Enum):
    NO_MAP = auto()
    NEW_MAP = auto()
    TRACKING = auto()
    RECENTLY_LOST = auto()
    LOST = auto()


class StateMachine:
    """Each frame ends in one of the three `on_` methods, which returns the state and the reason that are published."""

    def __init__(self) -> None:
        self.phase = Phase.NO_MAP
        self.last_lost_frame: Frame | None = None  # the previous frame, if it was lost and had features
        self.segment = 0
        self._segment_count = 0
        self._last_tracked_ns = 0
        self._lost_frame_count = 0
        self._confirmed_frame_index = -1  # of the latest keyframe that `confirm_new_map` accepted or deferred
        self._mature_frame_index = 0  # from which a loss of the map is waited out
        self._end_reason: Reason | None = Reason.FIRST_FRAME  # of the reset, or of the current loss

    def reset(self, reason: Reason) -> None:
        if self._segment_count:
            self._end_reason = reason
        self.phase = Phase.NO_MAP
        self.last_lost_frame = None

    def on_new_map(self, frame: Frame, failed: Estimate | None = None) -> TrackingStatus:
        """`failed` is the frame's estimate in the old map, if that was discarded."""
        self.segment = self._segment_count
        self._segment_count += 1
        self._mature_frame_index = frame.index + MIN_MAP_AGE_FRAMES if failed and not failed.invalidates_map else 0
        reason = self._end_reason or (failed.failure if failed else None)
        self._end_loss(Phase.NEW_MAP, frame)
        return State.INITIALIZING, reason

    def on_tracked(self, estimate: Estimate, is_metric: bool) -> TrackingStatus:
        self._end_loss(Phase.TRACKING, estimate.frame)
        if estimate.pose is None or estimate.pose.has_direction:
            return State.TRACKING, None
        return State.ROTATION_ONLY, Reason.FEW_DEPTHS if is_metric else Reason.NO_PARALLAX

    def on_lost(self, frame: Frame, reason: Reason) -> TrackingStatus:
        self.phase = self._get_phase_after_loss(frame, reason)
        if self._end_reason is None or (reason is Reason.MOVING_OBJECT and self.phase is Phase.RECENTLY_LOST):
            self._end_reason = reason
        self._lost_frame_count += 1
        self.last_lost_frame = frame if len(frame.features) else None
        return State.LOST, reason

    def should_discard_map(self, failed: Estimate) -> bool:
        """Return True if a frame that could not be tracked or relocalised may start a new map."""
        if failed.invalidates_map or self.last_lost_frame is None:
            return failed.invalidates_map
        return self._get_phase_after_loss(failed.frame, failed.failure) is Phase.LOST

    def confirm_new_map(self, estimate: Estimate) -> bool:
        """Return True if `estimate`, of the previous frame in a new map, justifies discarding the old map.

        A weak one can succeed by chance, so it counts only if the previous frame's did too.
        """
        if estimate.failure:
            return False
        is_repeated = self._confirmed_frame_index == estimate.frame.index
        self._confirmed_frame_index = estimate.keyframe.frame.index
        return is_repeated or not estimate.is_weak

    def _get_phase_after_loss(self, frame: Frame, reason: Reason | None) -> Phase:
        if self.phase not in (Phase.TRACKING, Phase.RECENTLY_LOST):
            return Phase.NO_MAP if self.phase is Phase.NO_MAP else Phase.LOST
        lost_ns = frame.stamp_ns - self._last_tracked_ns
        if reason is Reason.MOVING_OBJECT:
            has_timed_out = self._lost_frame_count >= MOVING_OBJECT_TIMEOUT_FRAMES
        elif self._end_reason is Reason.MOVING_OBJECT:
            has_timed_out = self._lost_frame_count >= MOVING_OBJECT_TIMEOUT_FRAMES or lost_ns > MOVING_OBJECT_TIMEOUT_NS
        else:
            has_timed_out = (
                self._lost_frame_count >= TIMEOUT_FRAMES
                or lost_ns > TIMEOUT_NS
                or frame.index < self._mature_frame_index
            )
        # What a covered lens sees once it is free again is the scene, wherever the camera has gone meanwhile.
        return Phase.LOST if has_timed_out or frame.image.is_blank else Phase.RECENTLY_LOST

    def _end_loss(self, phase: Phase, frame: Frame) -> None:
        self.phase = phase
        self._last_tracked_ns = frame.stamp_ns
        self._lost_frame_count = 0
        self.last_lost_frame = self._end_reason = None
