"""A keyframe, and the match that connects it to the previous one."""

from dataclasses import dataclass
from typing import NamedTuple

from xfeat_ros.depth.measurements import DepthMeasurements, Depths
from xfeat_ros.estimation.planar_ambiguity import PlaneHypothesis
from xfeat_ros.features.frame import Frame
from xfeat_ros.matching.matches import Matches
from xfeat_ros.utils.arrays import Array


@dataclass(eq=False)
class Keyframe:
    """A frame with N keypoints that later frames are matched against. Its pose is in the map's table of keyframes."""

    frame: Frame
    keypoints: Array  # (N,) of `KEYPOINT`
    published_depths: Depths | None  # as in the frame's own result; None unless the map is metric
    # The tracker updates these, and the static counts of `keypoints`, with each frame that it matches.
    max_inlier_count: float = 0
    last_inlier_count: float = 0
    last_residual_scale: float = 0  # zero unless the last pose came from PnP
    planes: tuple[PlaneHypothesis, ...] = ()


class KeyframeLink(NamedTuple):
    """The M matches of a new keyframe against the keyframe that it was tracked with."""

    reference: Keyframe
    matches: Matches
    inliers: Array  # (M,) bool
    inverse_depths: Array  # (M,) of the reference's points, corrected by the new view
    has_scale: bool  # The pose came from points of known depth.


class MapInsertion(NamedTuple):
    """The input of `insert_keyframe`."""

    keyframe: Keyframe
    odom_from_body: Array
    twist: Array  # (6,) linear and angular velocity along the body's axes
    measurements: DepthMeasurements
    scene_inverse_depth: float
    scale_sigma: float  # the relative drift that the map's lengths may have
    link: KeyframeLink | None  # None if the translation is unknown, so that the pose stays fixed
