"""Reads a camera_calibration file, or a `CameraInfo` as printed by `ros2 topic echo` or `rostopic echo`."""

from types import SimpleNamespace

from xfeat_ros.io.calibration.entries import Calibration, Content, Request, get_first_entry, parse_numbers
from xfeat_ros.io.camera_info import compute_view_from_camera, parse_camera_info

MATRICES = {"k": "camera_matrix", "d": "distortion_coefficients", "r": "rectification_matrix", "p": "projection_matrix"}
ROI_FIELDS = ("x_offset", "y_offset", "width", "height")


def read_calibration(content: Content, request: Request) -> Calibration | None:
    """Return the requested camera, or None if a requested right camera is absent."""
    if request.is_right and not (content := content.get("right_camera", {})):
        return None
    k, d, r, p = (
        parse_numbers(get_first_entry(content, name, letter, letter.upper())) for letter, name in MATRICES.items()
    )
    size_keys = (
        ("width", "height")
        if "width" in content and "camera_matrix" not in content
        else ("image_width", "image_height")
    )
    size = [parse_numbers(content[key]).item() for key in size_keys]
    info = SimpleNamespace(
        width=int(size[0]),
        height=int(size[1]),
        k=k,
        d=d,
        p=p,
        distortion_model=content.get("distortion_model") or "",
        binning_x=int(content.get("binning_x", 0)),
        binning_y=int(content.get("binning_y", 0)),
        roi=SimpleNamespace(**{name: int(content.get("roi", {}).get(name, 0)) for name in ROI_FIELDS}),
    )
    camera = parse_camera_info(info, request.rectified)
    return Calibration(
        camera, view_from_camera=compute_view_from_camera(k, r, p, request.rectified) if p.any() else None
    )
