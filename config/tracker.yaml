# The defaults. Copy this file and pass it as params_file. Most can also change at run time.
/**:
  ros__parameters:
    # The camera's output: one image, a stereo pair, or an image with registered depth. (mono, stereo, rgbd)
    sensor: mono
    # sparse matches keypoints, and semi_dense 8x8 cells. auto switches when the inlier count is low. (sparse,
    # semi_dense, auto)
    mode: sparse
    # The feature matcher for every frame: nearest neighbours, or LighterGlue at many times the cost. (nearest,
    # lighterglue)
    matcher: nearest
    # The maximum number of keypoints in a sparse frame. (64 to 8192)
    max_keypoints: 1024
    # The maximum number of cells in a semi-dense frame. (256 to 16384)
    max_cells: 4096
    # Extract cells at two scales, as the paper does: for zoom, at twice the network's cost.
    two_scales: false
    # Larger images are downscaled to this pixel count for the network. Outputs are in the original's pixels. (20000
    # to 4000000)
    max_pixels: 307200
    # An image file whose black pixels exclude keypoints, such as on the robot's own body.
    mask: ''
    # A frame becomes the keyframe when its inlier count falls to this fraction of the keyframe's maximum. (0.1 to
    # 0.95)
    keyframe_overlap: 0.55
    # A frame becomes the keyframe when its median parallax reaches this angle. (0.1 to 30.0)
    keyframe_parallax_deg: 3.5
    # The base moves in a plane, so its height, roll and pitch are held constant.
    planar: false
    # The inference engine. auto is openvino if it is installed, else torch, which is PyTorch on the CPU. (auto,
    # openvino, torch, cuda)
    backend: auto
    # The inference precision. auto is int8 with openvino on x86, else fp32. fp16 needs ARMv8.2 or later. (auto,
    # fp32, fp16, int8)
    precision: auto
    # The maximum number of threads that process a frame concurrently. (1 to 64)
    threads: 2
    # The directory of the XFeat authors' weights. If empty, XFEAT_WEIGHTS_DIR, or else one verified download.
    weights_dir: ''
    # tiny and small are built in, and xfeat is the authors' network. Anything else is a weights file's path.
    network: tiny
    # How a frame that would be lost is matched again: semi-densely, or by LighterGlue. (semi_dense, lighterglue)
    recovery: semi_dense
    # Remove an infrared projector's dots. Disable it if the scene's only texture is small bright spots.
    remove_dots: true
    # The maximum stamp difference between an image and its right or depth image. 0 requires equal stamps. (0.0 to
    # 1.0)
    max_pair_gap_s: 0.02
    # Metres per unit of the depth image. 0 reads integers as millimetres and floats as metres. (0.0 to 1000.0)
    depth_unit_m: 0.0
    # Whether the image is already undistorted, so that P applies. auto: detect it from the topic or the images.
    # (auto, true, false)
    rectified: auto
    # Whether the image's frame is optical, or a link with x forward. auto: optical, with no odometry if ambiguous.
    # (auto, true, false)
    optical_frame: auto
    # Track every frame in order, as for a replay, instead of only the newest.
    queue_frames: false
    # The odometry's child frame, which TF must connect to the image's. If empty, the image's frame.
    base_frame: base_link
    # The odometry's parent frame.
    odom_frame: odom
    # Broadcast odom_frame to base_frame. Leave it off if a filter or a driver does.
    publish_tf: false
    # The topic of an IMU, as sensor_msgs/Imu. If empty, none is used.
    imu_topic: ''
    # The accelerometer's sensor_msgs/Imu topic, if the driver publishes only the gyroscope on imu_topic.
    accelerometer_topic: ''
    # A Kalibr chain or a EuRoC camera's sensor.yaml with the IMU's extrinsics. If empty, they come from TF.
    imu_calibration: ''
    # Added to the IMU's stamps, besides the time shift in imu_calibration. (-2147483648.0 to 2147483648.0)
    imu_time_offset_s: 0.0
    # The gyroscope's noise on the running robot, in rad/s/sqrt(Hz). (1e-05 to 0.1)
    gyroscope_noise_density: 0.0005
    # The accelerometer's noise on the running robot, in m/s^2/sqrt(Hz). (0.0001 to 1.0)
    accelerometer_noise_density: 0.01
    # The topic of wheel odometry, as nav_msgs/Odometry. If empty, none is used.
    wheel_odom_topic: ''
    # Added to the wheel odometry's stamps. (-2147483648.0 to 2147483648.0)
    wheel_time_offset_s: 0.0
    # mapping closes loops, and continues map_file if that exists. localization finds the camera in map_file. (off,
    # mapping, localization)
    map_mode: 'off'
    # The map to open. In mapping, it is also saved by save_map and at shutdown.
    map_file: ''
    # The frame of map_pose, and the parent of odom_frame on TF.
    map_frame: map
    # The rate of the odometry and TF, predicted by the IMU or the wheels. 0 follows the camera's frames and rate.
    # (0.0 to 1000.0)
    odom_rate_hz: 0.0
    # Also publish tracks for the estimator of VINS-Mono or VINS-Fusion. (none, mono, fusion)
    vins: none
    # The maximum rate at which the VINS tracks are published. (1.0 to 1000.0)
    vins_rate_hz: 10.0
    # Configure and activate at start-up. Turn it off for a lifecycle manager.
    autostart: true
