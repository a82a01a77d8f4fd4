# Two cameras that are triggered together, calibrated with camera_calibration.
/**:
  ros__parameters:
    sensor: stereo
    max_pair_gap_s: 0.005  # Motion between the two exposures would be mistaken for disparity.
