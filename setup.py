"""`pip install .` gives the library without ROS. colcon builds from CMakeLists.txt instead."""

from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup

here = Path(__file__).parent
manifest = ElementTree.parse(here / "package.xml")


def read_requirements(name: str) -> list[str]:
    return [line for line in (here / "requirements" / name).read_text().splitlines() if not line.startswith("#")]


setup(
    name="xfeat_ros",
    version=manifest.findtext("version"),
    description=manifest.findtext("description"),
    license=manifest.findtext("license"),
    python_requires=">=3.10",
    packages=find_packages(include=["xfeat_ros*"]),
    package_data={
        "xfeat_ros.evaluation": ["*.css"],
        "xfeat_ros.features": ["*.npz"],
        "xfeat_ros.io.bags": ["definitions/*.msg"],
    },
    entry_points={"console_scripts": ["xfeat-ros = xfeat_ros.cli:main"]},
    install_requires=[*read_requirements("library.txt"), "opencv-python-headless>=4.5.4"],
    extras_require={"torch": read_requirements("torch.txt")},
)
