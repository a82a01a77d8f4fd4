"""Why a frame is not `TRACKING`, or why a segment began."""

from enum import Enum


class Reason(Enum):
    """`TrackResult.reason_code`. The values are the sentences of `TrackResult.reason`."""

    # A segment begins.
    FIRST_FRAME = "the tracker has started"
    RESET = "the tracker was reset"
    NEW_CALIBRATION = "the calibration changed"
    NEW_SETTINGS = "a setting of the sensor changed"
    NEW_IMAGE_SIZE = "the image size changed"
    STAMPS_JUMPED_BACK = "the stamps jumped back"
    EXCEPTION = "the tracker raised an exception"
    SCALE_LOST = "the camera turned away from all landmarks, which lost the unit of length"
    SCALE_FOUND = "the unit of length has become the metre"
    SCALE_UNKNOWN = "the unit of length is no longer the metre"

    # A frame is lost. If the map is then given up, the reason for the loss is also that for the next segment.
    BLANK = "the image is blank"
    NOISE = "successive images have nothing in common"
    FEW_FEATURES = "the image has too few features"
    FEW_MATCHES = "too few features match the keyframe"
    FEW_INLIERS = "no motion fits enough of the matches"
    POOR_GEOMETRY = "the inliers do not determine the pose"
    MOVING_OBJECT = "a moving object hides the scene"
    CONTRADICTS_PREDICTION = "the pose contradicts the camera's recent motion"
    CONTRADICTS_SENSORS = "the IMU and the wheel odometry outvote the camera"
    CONTRADICTS_MAP = "the views contradict the map's depths"

    # A frame has less than a full pose.
    NO_PARALLAX = "the views do not show the direction of translation"
    FEW_DEPTHS = "too few matched points have a depth"
    NO_SCALE = "the new map has no scale yet"
    NO_CALIBRATION = "there is no calibration"
