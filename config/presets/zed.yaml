# ros2 launch zed_wrapper zed_camera.launch.py camera_model:=zed2i publish_tf:=false publish_imu_tf:=true
# The topics are those of release 5.1 and later. With its own publish_tf, the driver broadcasts the odom frame.
/**:
  ros__parameters:
    sensor: rgbd
    base_frame: zed_camera_link  # The root of the driver's TF tree. On a robot, set base_link.
