"""Field conditions of cameras, drivers and clocks, with their expected results. `CASES` maps names to factories."""

import struct
import tempfile
from dataclasses import replace
from functools import cache, partial

import cv2
import drivers
import numpy as np
from field_routes import Case, InputFrame
from scenes import STEREO, add_noise, render_images, render_metric_frames

from xfeat_ros import Camera
from xfeat_ros.evaluation.scene import CAMERA, Panel, build_pose, build_room, compute_walk_pose
from xfeat_ros.io.camera_info import build_info_fields, build_stereo_info_fields
from xfeat_ros.io.images import CompressedImage, RawImage

START_NS = 10**12
PERIOD_NS = 10**8
INFO = build_info_fields(CAMERA)
POSES = [compute_walk_pose(index / 10) for index in range(8)]
WALL = [Panel((-5, -4, 2.5), (10, 0, 0), (0, 8, 0))]
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
CASES = {}
TRANSPORT_CASE_NAMES = []


def register_case(name, *, tests_transport=False, **variants):
    """Return a decorator that adds a factory to `CASES`: once, or once per value in `variants` as its argument.

    `tests_transport` marks a case about encodings, stamps, `CameraInfo` or synchronisation. The node handles these in
    code of its own, so only such cases are listed in `TRANSPORT_CASE_NAMES` and also sent through it.
    """

    def register_factory(factory):
        factories = {f"{name}: {key}": partial(factory, variant) for key, variant in variants.items()}
        factories = factories or {name: factory}
        CASES.update(factories)
        if tests_transport:
            TRANSPORT_CASE_NAMES.extend(factories)

    return register_factory


@cache
def render_walk():
    return render_images(build_room(), POSES)


@cache
def render_pairs(sensor):
    """Return (image, right image or depth) for every pose in `POSES`."""
    return [
        tuple(frame.values())
        for frame in render_metric_frames(build_room(), POSES, STEREO if sensor == "stereo" else CAMERA)
    ]


def to_grey(image):
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)


def to_image_message(image):
    return RawImage.from_array(image) if isinstance(image, np.ndarray) else image


def make_frames(images, poses=POSES, infos=(INFO,), secondary_images=(), stamps=None):
    """Return an `InputFrame` per image. Only the first has `infos`."""
    stamps = stamps or [START_NS + index * PERIOD_NS for index in range(len(images))]
    return [
        InputFrame(
            to_image_message(image),
            poses[i],
            stamps[i],
            infos * (not i),
            to_image_message(secondary_images[i]) if secondary_images else None,
        )
        for i, image in enumerate(images)
    ]


def make_metric_frames(
    sensor, indices=range(3), convert_secondary=lambda secondary_image: secondary_image, infos=None, **options
):
    """Return the frames of `render_pairs` at `indices`, with `convert_secondary` applied to right images or depths."""
    images, secondary_images = zip(*(render_pairs(sensor)[index] for index in indices), strict=True)
    infos = infos or (build_stereo_info_fields(STEREO) if sensor == "stereo" else (INFO,))
    return make_frames(
        images, [POSES[index] for index in indices], infos, [*map(convert_secondary, secondary_images)], **options
    )


def make_lens_case(camera, info=None, **settings):
    infos = (build_info_fields(camera) if info is None else info,)
    return Case(make_frames(render_images(build_room(), POSES[:3], camera), infos=infos), "ITT", settings=settings)


# Images


@register_case("encodings", tests_transport=True, packed={}, padded_big_endian={"padding": 6, "big_endian": True})
def _(layout):
    # These poses stay near the first keyframe. A return to a later keyframe's pose would rightly be ROTATION_ONLY.
    indices = [0] + [1 + index % 2 for index in range(len(drivers.LAYOUTS))]
    images = [
        drivers.make_raw_image(render_walk()[i], name, **layout)
        for i, name in zip(indices, ["mono8", *drivers.LAYOUTS], strict=True)
    ]
    return Case(make_frames(images, [POSES[i] for i in indices]), "IT+")


@register_case("bit depth", bits_10=(4, 0), bits_12=(16, 0), bits_14=(64, 0), thermal=(0.4, 29_000))
def _(gain_and_offset):
    gain, offset = gain_and_offset
    images = [(to_grey(image) * float(gain) + offset).astype(np.uint16) for image in render_walk()[:3]]
    return Case(make_frames(images), "ITT")


@register_case("hot object", small=(96, 6000), large=(260, 30_000))
def _(size_and_offset):
    size_px, offset = size_and_offset
    images = [to_grey(image).astype(np.uint16) + 8000 for image in render_walk()[:4]]
    for image in images[2:]:
        image[:size_px, :size_px] += offset
    return Case(make_frames(images), "ITTT")


@register_case("compressed", tests_transport=True)
def _():
    formats = ("jpeg", ".jpg"), ("jpg", ".jpg"), ("png", ".png"), ("bgr8; jpeg compressed bgr8", ".jpg")
    images = [
        drivers.make_compressed_image(image, image_format, suffix)
        for image, (image_format, suffix) in zip(render_walk(), formats, strict=False)
    ]
    return Case(make_frames(images), "ITTT")


@register_case("size", odd=(321, 243), wide=(753, 301), full_hd=(1920, 1080), uhd=(3840, 2160))
def _(size):
    camera = Camera(*size, [0.7 * size[0], 0, size[0] / 2, 0, 0.7 * size[0], size[1] / 2, 0, 0, 1])
    render_camera = camera.resize(size[0] // 3, size[1] // 3) if size[0] > 1000 else camera
    images = [
        cv2.resize(to_grey(image), size, interpolation=cv2.INTER_CUBIC)
        for image in render_images(build_room(), POSES[:3], render_camera)
    ]
    jpegs = [drivers.make_compressed_image(image, "jpeg", ".jpg") for image in images]
    return Case(make_frames(jpegs, infos=(build_info_fields(camera),)), "ITT")


@register_case(
    "bad frame",
    tests_transport=True,
    short=({"data": np.zeros(99, np.uint8)}, "99 bytes"),
    empty=({"width": 0, "height": 0}, "0x0"),
    unknown=({"encoding": "h264"}, "h264"),
    huge=({"width": 70_000, "height": 70_000}, "70000x70000"),
)
def _(fault):
    changed_fields, expected_message = fault
    images = [*map(RawImage.from_array, render_walk()[:3])]
    return Case(make_frames([images[0], replace(images[1], **changed_fields), images[2]]), "IDT", expected_message)


@register_case(
    "bad jpeg", tests_transport=True, truncated=slice(9000, None), gap=slice(9000, 12_000), no_header=slice(0, 300)
)
def _(deleted_bytes):
    images = [drivers.make_compressed_image(image, "jpeg", ".jpg") for image in render_walk()[:3]]
    return Case(
        make_frames([images[0], replace(images[1], data=np.delete(images[1].data, deleted_bytes)), images[2]]),
        "IDT",
        "corrupt",
    )


def make_covered_image_factories():
    """Return, by name, functions that create an image (480, 640) with no scene content, as from a covered lens."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[:480, :640]
    shading = 5 + 20 * np.exp(-((x - 200) ** 2 + (y - 240) ** 2) / 2e5)
    stripes = random.normal(size=640)[x]
    pattern = cv2.GaussianBlur(random.normal(8, 3, x.shape), (3, 3), 0)
    return {
        "black": lambda: np.zeros(x.shape, np.uint8),
        "white": lambda: np.full(x.shape, 255, np.uint8),
        "noise": lambda: random.integers(0, 256, x.shape, np.uint8),
        "shaded_cap": lambda: shading.astype(np.uint8),
        "striped_cap": lambda: add_noise((8 + stripes + random.normal(size=480)[y] / 9)[..., None], random, 1)[..., 0],
        "patterned_cap": lambda: add_noise(pattern[..., None], random, 1)[..., 0],
    }


@register_case("covered", **{name: name for name in make_covered_image_factories()})
def _(name):
    make_covered_image = make_covered_image_factories()[name]
    first, second, third, *_ = render_walk()
    images = [make_covered_image(), first, second, *(make_covered_image() for _ in range(13)), third]
    return Case(make_frames(images, [None, *POSES[:2], *[None] * 13, POSES[2]]), "LITL{13}T")


@register_case(
    "camera changes",
    tests_transport=True,
    resolution=CAMERA.resize(320, 240),
    calibration=replace(CAMERA, D=[-0.2, 0.05]),
)
def _(camera):
    frames = make_frames(render_walk()[:2] + render_images(build_room(), POSES[2:5], camera))
    frames[2] = replace(frames[2], infos=(build_info_fields(camera),))
    return Case(frames, "ITITT", segment_count=2)


# Calibration and depth

BARREL = replace(CAMERA, D=[-0.28, 0.07, 2e-4, 2e-5])
LENSES = {
    "plumb_bob": BARREL,
    "rational": replace(CAMERA, D=[0.33, -0.07, 0, 0, 0, 0.73, -0.04, -0.02], model="rational_polynomial"),
    "tilted": replace(
        CAMERA, D=[-0.2, 0.05, 0, 0, 0, 0.02, 0, 0, 0.003, 0, 0, 0, 0.02, -0.03], model="rational_polynomial"
    ),
    "omni": Camera(640, 480, [1000, 0, 320, 0, 1000, 240, 0, 0, 1], [1.5, -0.1], "omni"),
    "double_sphere": Camera(512, 512, [158, 0, 255, 0, 158, 257, 0, 0, 1], [-0.17, 0.59], "double_sphere"),
    "equidistant": Camera(512, 512, [191, 0, 255, 0, 191, 257, 0, 0, 1], [0.0035, 0.0007, -0.002, 0], "equidistant"),
}
ROI = {"x_offset": 200, "y_offset": 100, "width": 1280, "height": 960}
FULL_SENSOR_CAMERA = Camera(1600, 1200, [1000, 0, 839.5, 0, 1000, 579.5, 0, 0, 1])
register_case("lens", **LENSES)(make_lens_case)


@register_case(
    "camera info",
    tests_transport=True,
    empty_d_zero_r=INFO | {"d": np.zeros(0), "r": np.zeros(9), "distortion_model": ""},
    zero_k=INFO | {"k": np.zeros(9)},
    binning_and_roi=build_info_fields(FULL_SENSOR_CAMERA) | {"roi": ROI, "binning_x": 2, "binning_y": 2},
    binning_included_in_k=INFO | {"width": 1280, "height": 960, "binning_x": 2, "binning_y": 2},
    roi_included_in_k=INFO
    | {"width": 1280, "height": 960, "roi": {"x_offset": 320, "y_offset": 240, "width": 640, "height": 480}},
    another_resolution=build_info_fields(CAMERA.resize(1280, 960)),
)
def _(info):
    return Case(make_frames(render_walk()[:3], infos=(info,)), "ITT", max_error_deg=0.05)


@register_case("rectified with D", tests_transport=True)
def _():
    info = build_info_fields(replace(BARREL, K=BARREL.K * [[1.1], [1.1], [1]])) | {"p": INFO["p"]}
    return Case(
        make_frames(render_walk()[:3], infos=(info,)), "ITT", settings={"rectified": "true"}, max_error_deg=0.05
    )


@register_case("all-zero camera info", tests_transport=True)
def _():
    return Case(
        make_frames(render_walk()[:3], infos=(INFO | {"k": np.zeros(9), "p": np.zeros(12)},)), "UUU", "all zero"
    )


@register_case("sample calibration of usb_cam", tests_transport=True)
def _():
    sample_k = np.array([438.783367, 0, 305.593336, 0, 437.302876, 243.738352, 0, 0, 1])
    return Case(make_frames(render_walk()[:3], infos=(INFO | {"k": sample_k},)), "UUU", "sample calibration of usb_cam")


@register_case("camera info of another shape", tests_transport=True)
def _():
    info = build_info_fields(replace(CAMERA, width=848))
    return Case(
        make_frames(render_walk()[:1], infos=(info,)),
        "D",
        "640x480, but the calibration is for 848x480",
        segment_count=0,
    )


def add_holes(depth, invalid_values):
    """Overwrite some rows and columns of `depth` with each of `invalid_values`, and return it."""
    for index, invalid_value in enumerate(invalid_values):
        depth[index * 40 :: 170, :] = depth[:, index * 50 : index * 50 + 25] = invalid_value
    return depth


def compress_depth(depth):
    content = struct.pack("<iff", 0, 0, 0) + cv2.imencode(".png", (1000 * depth).astype(np.uint16))[1].tobytes()
    return CompressedImage("16UC1; compressedDepth png", np.frombuffer(content, np.uint8))


@register_case(
    "depth",
    tests_transport=True,
    millimetres=(lambda depth: add_holes((1000 * depth).astype(np.uint16), (0, 65535)), {}),
    metres=(lambda depth: add_holes(depth.copy(), (0, np.nan, np.inf, -np.inf)), {}),
    another_unit=(lambda depth: (5000 * depth).astype(np.uint16), {"depth_unit_m": 0.0002}),
    half_size=(lambda depth: cv2.resize(depth, (320, 240)), {}),
    compressed=(compress_depth, {}),
    rvl=(lambda depth: drivers.encode_rvl((1000 * depth).astype(np.uint16)), {}),
)
def _(depth_format):
    convert_depth, settings = depth_format
    return Case(make_metric_frames("rgbd", convert_secondary=convert_depth), "ITT", sensor="rgbd", settings=settings)


@register_case("depth of another shape", tests_transport=True)
def _():
    return Case(make_metric_frames("rgbd", [0], lambda depth: depth[:360]), "D", "640x360", 0, "rgbd")


@register_case("depth in another frame", tests_transport=True)
def _():
    return Case(
        [replace(make_metric_frames("rgbd")[0], secondary_frame_id="infrared")], "D", "must be registered", 0, "rgbd"
    )


@register_case("stereo images swapped")
def _():
    frames = [
        replace(frame, image=frame.secondary_image, secondary_image=frame.image)
        for frame in make_metric_frames("stereo", range(2))
    ]
    return Case(frames, "DD", "swapped", 0, "stereo")


@register_case(
    "stereo infos",
    tests_transport=True,
    swapped=(build_stereo_info_fields(STEREO)[::-1], "swapped"),
    zero_baseline=((INFO, INFO), "baseline"),
)
def _(fault):
    infos, expected_message = fault
    return Case(make_metric_frames("stereo", infos=infos), "UUU", expected_message, sensor="stereo")


@register_case("Tx of the other sign", tests_transport=True)
def _():
    left, right = build_stereo_info_fields(STEREO)
    return Case(make_metric_frames("stereo", infos=(left, right | {"p": abs(right["p"])})), "ITT", sensor="stereo")


@register_case("stereo that is already rectified", tests_transport=True)
def _():
    raw_camera = replace(
        BARREL,
        right=replace(BARREL, K=BARREL.K * [[1], [1.02], [1]]),
        right_from_left=build_pose((-0.12, 0, 0), (1, 0, 0)),
    )
    infos = tuple(
        raw_info | {"p": rectified_info["p"]}
        for raw_info, rectified_info in zip(*map(build_stereo_info_fields, (raw_camera, STEREO)), strict=True)
    )
    return Case(make_metric_frames("stereo", infos=infos), "ITT", sensor="stereo", is_rectified=True)


# Time

STAMP_TICKS = {
    "repeated": [5, 5, 6, 6, 6, 7],
    "zero": [0] * 6,
    "out_of_order": [1, 2, 4, 3, 5, 6],
    "one_zero": [5, 6, 7, 0, 8, 9],
    "gap": [1, 2, 3, 80, 81, 82],
}
for sensor in ("mono", "rgbd"):

    def make_stamped_frames(ticks, indices, sensor):
        stamps = [tick * PERIOD_NS for tick in ticks]
        if sensor == "mono":
            return make_frames([render_walk()[i] for i in indices], [POSES[i] for i in indices], stamps=stamps)
        return make_metric_frames(sensor, indices, stamps=stamps)

    @register_case(f"{sensor} stamps", tests_transport=True, **STAMP_TICKS)
    def _(ticks, sensor=sensor):
        return Case(make_stamped_frames(ticks, range(6), sensor), "ITTTTT", sensor=sensor)

    @register_case(f"{sensor} looping bag", tests_transport=True)
    def _(sensor=sensor):
        indices = [*range(8), *range(4)]
        return Case(
            make_stamped_frames([100 + index for index in indices], indices, sensor),
            "IT{7}[TRL]ITT",
            segment_count=2,
            sensor=sensor,
        )


# Motion and scene


@register_case("at rest")
def _():
    random = np.random.default_rng(0)
    return Case(
        make_frames([add_noise(render_walk()[0], random, 4) for _ in range(12)], POSES[:1] * 12),
        "IR+",
        max_error_deg=0.02,
    )


@register_case("rotation", pan=(0.6, 3, 0.4), full_roll=(0, 0, 10))
def _(step_deg):
    poses = [build_pose(rotation_deg=index * np.array(step_deg)) for index in range(37 if step_deg[2] > 1 else 8)]
    return Case(make_frames([*map(to_grey, render_images(build_room(), poses))], poses), "IR+")


@register_case("flat wall")
def _():
    poses = [build_pose((0.04 * i, 0.01 * i, 0.05 * i), (0.3 * i, -0.8 * i, 0)) for i in range(10)]
    # The first lateral step, 0.041 m at 2.5 m from the wall, shifts the image like a rotation of 0.95 degrees.
    return Case(make_frames(render_images(WALL, poses), poses), "I[RT]+TTT", max_rotation_only_error_deg=1.2)


@register_case("crossing object")
def _():
    poses = [compute_walk_pose(index / 30) for index in range(10)]
    images = render_images(
        lambda i: [*build_room(), Panel((-0.9 + 0.05 * i, -1.5, 1.5), (0.64, 0, 0), (0, 3, 0))], poses
    )
    return Case(make_frames(images, poses), "I[RT]+T")


@register_case("robot's body in view")
def _():
    mask_path = f"{TEMPORARY_DIRECTORY.name}/mask.png"
    cv2.imwrite(mask_path, np.repeat([[255], [255], [0], [0], [0]], 7, 1).astype(np.uint8))
    images = [np.vstack([image[:200], render_walk()[0][200:]]) for image in render_walk()[:4]]
    return Case(make_frames(images), "ITTT", settings={"mask": mask_path}, max_error_deg=0.3)


@register_case("blur, exposure and dropped frames")
def _():
    frame_indices = [0, 1, 2, 3, 7]
    images = [render_walk()[index] for index in frame_indices]
    images[1:4] = cv2.blur(images[1], (9, 3)), images[2] // 4, cv2.convertScaleAbs(images[3], alpha=1.6)
    return Case(make_frames(images, [POSES[index] for index in frame_indices]), "IT+", max_error_deg=0.3)


@register_case("textured occluder")
def _():
    occluded_images = render_images(WALL, [build_pose((0.1 * index, 0, 1.5)) for index in range(3)])
    return Case(make_frames([*render_walk()[:2], *occluded_images, render_walk()[5]]), "ITLLLT")


@register_case("few inliers")
def _():
    patch_image = np.full((480, 640, 3), 120, np.uint8)
    patch_image[220:244, 300:324] = render_walk()[2][220:244, 300:324]
    return Case(make_frames([*render_walk()[:2], patch_image, render_walk()[3]]), "ITLT")


@register_case("new view after a blackout", stereo="stereo", rgbd="rgbd")
def _(sensor):
    frames = make_metric_frames(sensor, range(8))
    reversed_poses = [build_pose((0.03 * i, 0, 0), (0, 170, 0)) for i in range(3)]
    for index in (2, 3, 4):
        frames[index] = replace(frames[index], image=to_image_message(np.zeros((480, 640), np.uint8)))
    camera = STEREO if sensor == "stereo" else CAMERA
    for index, arrays in enumerate(render_metric_frames(build_room(), reversed_poses, camera)):
        image, secondary_image = map(to_image_message, arrays.values())
        frames[5 + index] = replace(
            frames[5 + index], image=image, secondary_image=secondary_image, true_pose=reversed_poses[index]
        )
    return Case(frames, "ITLLLLIT", segment_count=2, sensor=sensor)
