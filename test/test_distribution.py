"""The documentation and the packaging."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from xfeat_ros.ros.parameter_file import format_parameter_table

ROOT = Path(__file__).parents[1]


def test_the_parameters_page_is_generated_from_the_settings():
    assert format_parameter_table() in (ROOT / "docs/parameters.md").read_text()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_wheel_contains_every_file_of_the_package(tmp_path):
    for name in ("xfeat_ros", "msg", "requirements"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "package.xml"):
        shutil.copy(ROOT / name, tmp_path)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("xfeat_ros/**/*.*")}
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "."], cwd=tmp_path, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files | {"xfeat_ros/io/bags/definitions/Matches.msg"} <= set(wheel.namelist())


def test_package_xml_declares_every_dependency_of_the_node_and_the_launch_files():
    text = "".join(
        path.read_text()
        for path in (*ROOT.glob("xfeat_ros/ros/*.py"), *ROOT.glob("xfeat_ros/playback/*.py"), *ROOT.glob("launch/*.py"))
    )
    modules = set(re.findall(r"^ *(?:from|import) (\w+)(?:[\w.]* import|$)", text, re.MULTILINE))
    rosdep_keys = {"cv2": "python3-opencv", "numpy": "python3-numpy", "yaml": "python3-yaml", "tf2_ros": "tf2_ros_py"}
    dependencies = {rosdep_keys.get(module, module) for module in modules - sys.stdlib_module_names - {"xfeat_ros"}}
    dependencies |= {f"ros2{verb}" for verb in re.findall(r'"ros2", "(\w+)"', text)}
    dependencies |= set(re.findall(r"find_package\((\w+)", (ROOT / "CMakeLists.txt").read_text()))
    assert {"ros2bag", "ament_index_python", "ament_cmake_python", "python3-yaml"} <= dependencies
    assert dependencies <= set(re.findall(r"depend>([\w-]+)<", (ROOT / "package.xml").read_text()))
