# The N keypoints of one camera frame. One message goes out for every processed frame, tracked or not.
# Pixels are those of the image as received: x right, y down, (0, 0) at the centre of the top-left pixel.

uint8 SPARSE=0
uint8 SEMI_DENSE=1

std_msgs/Header header  # The image's.
uint32 segment          # As in Matches.
bool is_keyframe        # Later frames are matched against this one. Such frames also go out on the keyframe topic.
uint8 mode              # SPARSE, or SEMI_DENSE: the keypoints are then the centres of cells, until they are matched.
uint32 width            # Of the image, in pixels.
uint32 height
uint64 frame_index      # Counts processed frames from 0, so it names a frame even when stamps repeat.

float32[] keypoints     # 2N: x and y in turn. Matched keypoints are at their refined positions. Empty on a blank image.
uint64[] track_ids      # N: kept while a point is matched as an inlier, across keyframes. A node never reuses one.
float32[] scores        # N: from 0 to 1, higher is better.
uint32 descriptor_size  # D.
float32[] descriptors   # N*D: one keypoint after another, each of unit length. Compare them by their dot product.

# For stereo and depth cameras. Empty for a mono camera and when UNCALIBRATED; NaN for a keypoint without a value.
# A stereo keyframe has values wherever the pair shows them, and other stereo frames for their inliers.
float32[] depths        # N: metres along the optical axis.
float32[] depth_sigmas  # N: their standard deviations, in metres.
float32[] right_points  # 2N: x and y in the right image, as measured. Only a stereo keyframe has any.
float32[] positions     # 3N: x, y and z in turn, in metres in the optical frame. z is the depth.
