"""The back end's keyframes and observations, built from the front-end's messages."""

from dataclasses import dataclass, field
from functools import cached_property

import gtsam
import numpy as np
from geometry_msgs.msg import Pose
from xfeat_ros.msg import Matches

from xfeat_ros.matching.retrieval import compute_global_descriptor

MAX_SIGMA_PX = 0.7  # Larger covariances are those of points on edges, or of patches that did not align.
TRACK_SIGMA_PX = 0.4  # A track drifts slightly at each keyframe.


@dataclass(frozen=True)
class Observation:
    """One track in one keyframe."""

    index: int  # into the keyframe's Features
    bearing: np.ndarray  # (3,) unit
    sigma_rad: float
    distance: float  # in metres; NaN without stereo or depth
    distance_sigma: float


@dataclass(eq=False)
class Keyframe:
    message: Matches
    odometry: gtsam.Pose3  # the front-end's estimate; after its bundle adjustment once the next frame has arrived
    pose: gtsam.Pose3  # the optimised estimate
    observations: dict[int, Observation] = field(default_factory=dict)  # by track id
    descriptors: np.ndarray | None = None  # (N, D), once received on the keyframe topic

    @cached_property
    def global_descriptor(self) -> np.ndarray:
        return compute_global_descriptor(self.descriptors)

    @property
    def key(self) -> int:
        return gtsam.symbol("x", self.message.frame_index)


def read_pose(pose: Pose) -> gtsam.Pose3:
    rotation = pose.orientation
    position = pose.position
    return gtsam.Pose3(
        gtsam.Rot3.Quaternion(rotation.w, rotation.x, rotation.y, rotation.z), [position.x, position.y, position.z]
    )


def add_observations(keyframe: Keyframe, reference: Keyframe) -> None:
    """Add each precise inlier match as an observation to both `keyframe` and `reference`, its matched keyframe."""
    message = keyframe.message
    sigmas_px = np.sqrt(np.reshape(message.point_covariances, (-1, 3))[:, [0, 2]].max(axis=1))
    inlier_indices = np.flatnonzero(np.array(message.inliers, bool) & (sigmas_px < MAX_SIGMA_PX))
    if len(inlier_indices) < 2:
        return
    for owner, prefix in ((keyframe, ""), (reference, "keyframe_")):
        indices, points, bearings, depths, depth_sigmas = (
            np.array(getattr(message, prefix + name))
            for name in ("indices", "points", "bearings", "depths", "depth_sigmas")
        )
        points = points.reshape(-1, 2)
        bearings = bearings.reshape(-1, 3).astype(float)
        radians_per_pixel = np.sqrt(
            bearings[inlier_indices].var(axis=0).sum() / points[inlier_indices].var(axis=0).sum()
        )
        for i in inlier_indices:
            distance = (
                (depths[i] / bearings[i, 2], depth_sigmas[i] / bearings[i, 2]) if message.metric else (np.nan,) * 2
            )
            sigma_rad = radians_per_pixel * np.hypot(sigmas_px[i], TRACK_SIGMA_PX)
            owner.observations.setdefault(
                message.track_ids[i], Observation(indices[i], bearings[i], sigma_rad, *distance)
            )
