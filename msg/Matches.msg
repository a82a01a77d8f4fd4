# One camera frame against its keyframe: M matches and the motion that they show. One message goes out for every
# processed frame, tracked or not.
# Pixels are those of the images as received: x right, y down, (0, 0) at the centre of the top-left pixel.
# Poses and rays are in optical frames: x right, y down, z ahead.

uint8 INITIALIZING=0   # A segment's first frame. It has no keyframe and no matches.
uint8 TRACKING=1       # relative_pose holds a rotation and a translation.
uint8 ROTATION_ONLY=2  # The views show no parallax, or no depth. The translation is zero, with a variance of 1e6.
uint8 LOST=3           # No pose and no inliers. There may be matches, which should not be trusted.
uint8 UNCALIBRATED=4   # No usable CameraInfo: matches and inliers, but no rays and no pose.
uint8 PREDICTED=5      # As LOST, but the poses come from an IMU or wheels. An unknown translation is as in ROTATION_ONLY.

uint8 MONO=0
uint8 STEREO=1
uint8 RGBD=2

uint8 SPARSE=0
uint8 SEMI_DENSE=1

std_msgs/Header header  # The image's.
uint64 frame_index      # Counts processed frames from 0, so it names a frame even when stamps repeat.
uint32 segment          # Starts at 0 and rises at each restart. No match, map or unit links two segments.
uint8 state             # One of the first six constants.
uint8 sensor            # MONO, STEREO or RGBD.
uint8 mode              # SPARSE or SEMI_DENSE: this frame's features. The keyframe's differ just after a change.
bool is_keyframe        # Later frames are matched against this one.
uint32 width            # Of both images, in pixels.
uint32 height
uint32 num_keypoints    # In this frame.
float32 processing_ms   # The tracker's time on this frame.

bool has_keyframe                       # If false, the next three fields are zero or empty, and M is 0.
builtin_interfaces/Time keyframe_stamp  # The keyframe image's.
string keyframe_frame_id
uint64 keyframe_index                   # The keyframe's frame_index. After a loss it may be an earlier keyframe.

uint32[] indices             # M: into this frame's Features.
uint64[] track_ids           # M: of this frame's keypoints. An inlier has the same id in the keyframe.
uint32[] keyframe_indices    # M: into the keyframe's Features.
uint8[] inliers              # M: 1 if the match fits the motion, else 0.
float32[] similarities       # M: the cosines of the two descriptors.
float32[] points             # 2M: x and y in turn, refined to a fraction of a pixel where the patch allows.
float32[] keyframe_points    # 2M: the same for every frame that is matched against this keyframe.
float32[] point_covariances  # 3M: xx, xy and yy of each point given its keyframe point, in square pixels.

# The undistorted coordinates, as unit rays so that they hold for lenses of any width. x/z and y/z are the normalised
# image coordinates. Empty when UNCALIBRATED; NaN for a point outside the lens model's range, which is no inlier.
float32[] bearings           # 3M: x, y and z in turn.
float32[] keyframe_bearings  # 3M

# Empty unless metric; NaN for a match without a value, as in Features.
float32[] depths                 # M: metres along the optical axis.
float32[] depth_sigmas           # M: their standard deviations, in metres.
float32[] right_points           # 2M: x and y in the right image.
float32[] keyframe_depths        # M
float32[] keyframe_depth_sigmas  # M
float32[] keyframe_right_points  # 2M

# This camera in the keyframe's optical frame. The covariance is in that frame too: x, y, z, then rotations about them
# in radians. Unless TRACKING, ROTATION_ONLY or PREDICTED it is the identity, with variances of 1e6.
geometry_msgs/PoseWithCovariance relative_pose
bool metric            # Lengths are in metres, and not in a mono segment's own unit. It changes with the segment alone.
bool unit_translation  # That unit is not known yet: the translation has length 1, and a variance of 1 along itself.

# This camera in the optical frame of the first one. If metric, a new segment goes on from the last pose; if not, it
# starts again at the identity. The identity when LOST or UNCALIBRATED.
# A keyframe is bundle-adjusted after its own message. When TRACKING without unit_translation, pose is the keyframe's
# latest adjusted pose * relative_pose, so pose * inverse(relative_pose) gives that adjusted pose from the next frame on.
# Use adjusted keyframe poses for odometry edges: a chain of relative_pose lacks the adjustments, and drifts more.
geometry_msgs/Pose pose
