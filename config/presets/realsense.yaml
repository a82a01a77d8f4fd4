# ros2 launch realsense2_camera rs_launch.py align_depth.enable:=true enable_sync:=true
/**:
  ros__parameters:
    sensor: rgbd
    base_frame: camera_link  # The root of the driver's TF tree. On a robot, set base_link.
