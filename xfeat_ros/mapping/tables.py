"""The tables of the local map, as structured arrays that kernels take."""

from typing import Annotated

import numpy as np

from xfeat_ros.depth.measurements import OFFSET_TERM_COUNT
from xfeat_ros.utils.arrays import Array, define_table

NO_LANDMARK = -1

# One row for each keypoint of a keyframe.
KEYPOINT = define_table(
    ray=(float, (3,)),  # unit, without rolling-shutter compensation
    row_time=float,
    landmark_id=int,  # NO_LANDMARK until the keyframe is in the map. The landmark may have left the map since.
    inverse_depth=float,  # after the keyframe's own adjustment
    inverse_depth_sigma=float,
    has_depth=bool,  # Otherwise the inverse depth is little more than a prior.
    static_count=int,  # see `tracking.moving_points`
    is_aligned=bool,  # Its patch was aligned when it last was an inlier.
)

# One row for each keyframe, oldest first.
KEYFRAME = define_table(
    id=int,  # the frame's index
    camera_index=int,
    odom_from_body=(float, (4, 4)),
    linear_velocity=(float, (3,)),  # of the camera, in the map's unit per second along odom's axes
    angular_velocity=(float, (3,)),  # in radians per second about the camera's axes
    is_fixed=bool,  # No landmark with a depth connects it to older keyframes.
    last_observer_id=int,  # of the latest keyframe that observed many of its landmarks
)

# One row for each landmark, by ascending id. A landmark is a patch of its host keyframe, and lies on that patch's ray.
LANDMARK = define_table(
    id=int,  # the id that its keypoint got at extraction; also its track id, if the track began there
    host=int,  # index into the keyframes
    pixel=(np.float32, (2,)),  # in the host's image for patches
    row_time=float,
    ray=(float, (3,)),  # unit, in the host, without rolling-shutter compensation
    ray_by_x=(float, (3,)),  # the derivatives of `ray` by `pixel`
    ray_by_y=(float, (3,)),
    inverse_depth=float,
    inverse_depth_sigma=float,
    miss_count=int,  # of consecutive keyframes that searched for it and did not find it
    first_observation=int,  # index into the observations; it is the host's
    observation_count=int,
)

# One row for each observation of a landmark by a keyframe, grouped by landmark.
OBSERVATION = define_table(
    keyframe=int,  # index into the keyframes
    row_time=float,
    # The two axes of the bearing's error ellipse, each over its squared length. They are perpendicular to the bearing.
    first_weight=(float, (3,)),
    second_weight=(float, (3,)),
    inverse_depth=float,  # as measured
    inverse_depth_sigma=float,  # infinite without a measurement
    offset_jacobian=(float, (OFFSET_TERM_COUNT,)),  # of `inverse_depth`, by each term of the disparity offset
)

KeypointTable = Annotated[Array, KEYPOINT, 1]
LandmarkTable = Annotated[Array, LANDMARK, 1]
ObservationTable = Annotated[Array, OBSERVATION, 1]
