# A webcam whose driver is started with ros2 run. Calibrate it, and pass the file to the driver as camera_info_url.
/**:
  ros__parameters:
    sensor: mono
    mode: auto  # Long indoor exposures blur the corners.
