# ros2 launch usb_cam camera.launch.py. Calibrate the camera, and pass the file to the driver as camera_info_url.
/**:
  ros__parameters:
    sensor: mono
    mode: auto  # Long indoor exposures blur the corners.
