"""The depth factor of a calibration file, and its precedence over other sources of the depth unit."""

import math
import re
from collections.abc import Callable
from typing import Any

from xfeat_ros.io.calibration.entries import Calibration, Content, parse_numbers
from xfeat_ros.io.depth_images import has_float_depth
from xfeat_ros.utils.errors import InputError

# ORB-SLAM's DepthMapFactor and RGBD.DepthMapFactor, and the keys that users add to files of other formats.
DEPTH_FACTOR_KEY = re.compile(r"(rgbd\.|camera\.|png_)?depth_?(map_?)?(factor|scale)", re.IGNORECASE)
UNIT_TOLERANCE = 0.01


def read_depth_unit_m(content: Content) -> float:
    """Return the metres per depth count that the file states, or 0 if it states none."""
    units_m = {}
    for key in filter(DEPTH_FACTOR_KEY.fullmatch, map(str, content)):
        if not 0 <= (factor := parse_numbers(content[key]).item()) < math.inf:
            raise InputError(f"{key} must be a positive number, not {factor}")
        # Tools state either counts per metre or metres per count. ORB-SLAM reads 0 as 1.
        units_m[key] = min(factor, 1 / factor) if factor else 1.0
    if units_m and not math.isclose(min(units_m.values()), max(units_m.values()), rel_tol=UNIT_TOLERANCE):
        raise InputError(f"{' and '.join(units_m)} state different depth factors")
    return float(next(iter(units_m.values()), 0))


def resolve_depth_unit_m(
    calibration: Calibration | None, read_depth_image: Callable[[], Any], recorded_unit_m: float = 0
) -> float:
    """Return the calibration's depth unit, or else `recorded_unit_m`, which is the recording's own or 0.

    Raise `InputError` if the calibration's unit contradicts the recorded one or the type of the depth image.
    """
    if calibration is None or not (unit_m := calibration.depth_unit_m):
        return recorded_unit_m
    is_float = has_float_depth(read_depth_image())
    if is_float != (unit_m == 1):
        conflict = "floats, which are metres by convention" if is_float else "integers, which cannot be whole metres"
    elif recorded_unit_m and not math.isclose(unit_m, recorded_unit_m, rel_tol=UNIT_TOLERANCE):
        conflict = f"recorded at {1 / recorded_unit_m:g} per metre"
    else:
        return unit_m
    raise InputError(
        f"The calibration's depth factor (DepthMapFactor) is {1 / unit_m:g} per metre, but the depth images are "
        f"{conflict}. Correct the factor, or set depth_unit_m"
    )
