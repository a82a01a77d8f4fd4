# ros2 launch depthai_ros_driver driver.launch.py, in release 3. Before Kilted the package is depthai_ros_driver_v3.
/**:
  ros__parameters:
    sensor: rgbd
    base_frame: oak_parent_frame  # The root of the driver's TF tree. On a robot, set base_link.
