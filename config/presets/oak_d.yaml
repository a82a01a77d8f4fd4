# ros2 launch depthai_ros_driver camera.launch.py, in release 2
/**:
  ros__parameters:
    sensor: rgbd
    base_frame: oak-d-base-frame  # The root of the driver's TF tree. On a robot, set base_link.
