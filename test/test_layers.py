"""The direction of imports."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "xfeat_ros"
# A layer may import only those before it. Each module of `utils` is a layer of its own.
UTILS_MODULES = [
    *(
        "errors",
        "arrays",
        "files",
        "cache",
        "kernel_compiler",
        "jit",
        "selection",
        "workers",
        "stopwatch",
        "stamps",
        "settings",
        "config",
    ),
    *("images", "contrast", "image_codecs", "tiles"),
]
LAYERS = [
    "utils.__init__",
    *(f"utils.{name}" for name in UTILS_MODULES),
    *("geometry", "features", "matching", "depth", "estimation", "mapping", "inertial", "tracking"),
    *("io", "global_map", "outputs", "training", "evaluation", "ros", "cli", "playback"),
]
ROS_PACKAGES = {"rclpy", "message_filters", "tf2_ros", "xfeat_ros.msg", "xfeat_ros.srv"}


def get_layer(module):
    """Return the entry of `LAYERS` for the dotted name `module`, which starts with `xfeat_ros`."""
    parts = module.split(".")[1:]
    return ".".join(parts[:2]) if parts[0] == "utils" else parts[0]


def iterate_imports():
    """Yield (layer, imported dotted name) for every import in the package, including those within functions."""
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = get_layer(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)


def is_ros_module(module):
    return any(f"{module}.".startswith(f"{package}.") for package in ROS_PACKAGES)


def test_no_layer_imports_a_later_layer():
    dependencies = {
        (layer, get_layer(name))
        for layer, name in iterate_imports()
        if name.startswith("xfeat_ros.") and not is_ros_module(name)
    }
    assert ("tracking", "mapping") in dependencies
    assert ("utils.cache", "utils.files") in dependencies
    assert not {
        (layer, imported_layer)
        for layer, imported_layer in dependencies
        if LAYERS.index(imported_layer) > LAYERS.index(layer)
    }


def test_only_the_node_and_playback_import_ros():
    assert {layer for layer, name in iterate_imports() if is_ros_module(name)} == {"ros", "playback"}


def test_the_array_type_and_the_settings_load_no_heavy_library():
    program = (
        "import sys, xfeat_ros.utils.arrays, xfeat_ros.utils.config; "
        "print({'cv2', 'numba', 'openvino'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
