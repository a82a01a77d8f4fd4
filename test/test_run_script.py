"""`scripts/run` on a machine for which no ROS wheels exist."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A stub for `python3 -m venv DIRECTORY`. Its `python` runs this interpreter, but only records the arguments of pip.
FAKE_VENV_SCRIPT = f"""#!/bin/sh
mkdir -p "$3/bin"
cat >"$3/bin/python" <<'END'
#!/bin/sh
if [ "$2" = pip ]; then echo "$@" >>pip_arguments; else exec "{sys.executable}" "$@"; fi
END
chmod +x "$3/bin/python"
"""


@pytest.mark.skipif(any(Path("/opt/ros").glob("*/share/rclpy")), reason="scripts/run would use the installed ROS 2")
def test_on_arm_without_ros_the_command_line_runs_and_no_wheel_is_requested(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("cmake", "requirements", "xfeat_ros", "package.xml"):
        (tmp_path / name).symlink_to(ROOT / name)
    (program_directory := tmp_path / "programs").mkdir()
    for name, content in (("uname", "#!/bin/sh\necho aarch64\n"), ("python3", FAKE_VENV_SCRIPT)):
        (program_directory / name).write_text(content)
        (program_directory / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{program_directory}:{os.defpath}", "PYTHONPATH": ""}
    output = subprocess.check_output(["scripts/run", "xfeat-ros", "--help"], cwd=tmp_path, env=environment, text=True)
    assert "eval" in output
    pip_arguments = (tmp_path / "pip_arguments").read_text()
    assert "library.txt" in pip_arguments
    assert "opencv" in pip_arguments
    assert "ros-wheels" not in pip_arguments
