"""The tracker's settings. ROS parameters, CLI options and the documented table all derive from this file."""

from dataclasses import dataclass

from xfeat_ros.utils.settings import Settings, setting

# Both in the order of the constants in `Matches.msg`.
SENSORS = ("mono", "stereo", "rgbd")
MODES = ("sparse", "semi_dense")


@dataclass(frozen=True)
class TrackerConfig(Settings):
    """The user-configurable settings of the tracker."""

    sensor: str = setting(
        "mono",
        "The camera's output: one image, a stereo pair, or an image with registered depth.",
        choices=SENSORS,
    )
    mode: str = setting(
        "sparse",
        "sparse matches keypoints, and semi_dense 8x8 cells. auto switches when the inlier count is low.",
        choices=(*MODES, "auto"),
    )
    matcher: str = setting(
        "nearest",
        "The feature matcher for every frame: nearest neighbours, or LighterGlue at many times the cost.",
        choices=("nearest", "lighterglue"),
    )
    max_keypoints: int = setting(1024, "The maximum number of keypoints in a sparse frame.", (64, 8192))
    max_cells: int = setting(4096, "The maximum number of cells in a semi-dense frame.", (256, 16384))
    two_scales: bool = setting(
        False, "Extract cells at two scales, as the paper does: for zoom, at twice the network's cost."
    )
    max_pixels: int = setting(
        640 * 480,
        "Larger images are downscaled to this pixel count for the network. Outputs are in the original's pixels.",
        (20_000, 4_000_000),
    )
    mask: str = setting("", "An image file whose black pixels exclude keypoints, such as on the robot's own body.")
    keyframe_overlap: float = setting(
        0.55,
        "A frame becomes the keyframe when its inlier count falls to this fraction of the keyframe's maximum.",
        (0.1, 0.95),
    )
    keyframe_parallax_deg: float = setting(
        3.5, "A frame becomes the keyframe when its median parallax reaches this angle.", (0.1, 30.0)
    )
    planar: bool = setting(False, "The base moves in a plane, so its height, roll and pitch are held constant.")
    backend: str = setting(
        "auto",
        "The inference engine. auto is openvino if it is installed, else torch, which is PyTorch on the CPU.",
        choices=("auto", "openvino", "torch", "cuda"),
    )
    precision: str = setting(
        "auto",
        "The inference precision. auto is int8 with openvino on x86, else fp32. fp16 needs ARMv8.2 or later.",
        choices=("auto", "fp32", "fp16", "int8"),
    )
    threads: int = setting(2, "The maximum number of threads that process a frame concurrently.", (1, 64))
    weights_dir: str = setting(
        "", "The directory of the XFeat authors' weights. If empty, XFEAT_WEIGHTS_DIR, or else one verified download."
    )
    network: str = setting(
        "tiny",
        "tiny and small are built in, and xfeat is the authors' network. Anything else is a weights file's path.",
    )
    recovery: str = setting(
        "semi_dense",
        "How a frame that would be lost is matched again: semi-densely, or by LighterGlue.",
        choices=("semi_dense", "lighterglue"),
    )
    remove_dots: bool = setting(
        True, "Remove an infrared projector's dots. Disable it if the scene's only texture is small bright spots."
    )
