# ros2 launch realsense2_camera rs_launch.py enable_infra1:=true enable_infra2:=true
/**:
  ros__parameters:
    sensor: stereo
    base_frame: camera_link  # The root of the driver's TF tree. On a robot, set base_link.
