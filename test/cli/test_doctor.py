import os
import re
import subprocess
from pathlib import Path

from xfeat_ros.cli import doctor, main


def test_working_installation_passes_and_reports_timings(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"back end +openvino.*poses +within.*ms a frame", output, re.DOTALL)
    assert re.search(r"stages +prepare [\d.]+ ms, extract [\d.]+ ms, match [\d.]+ ms, pose [\d.]+ ms", output)


def test_corrupt_authors_weights_give_a_warning_with_a_fix(tmp_path, monkeypatch, capsys):
    (tmp_path / "xfeat.pt").write_bytes(b"half")
    monkeypatch.setenv("XFEAT_WEIGHTS_DIR", str(tmp_path))
    assert main(["doctor"]) == 0
    assert re.search(r"warn +XFeat .*SHA-256.*XFEAT_WEIGHTS_DIR", capsys.readouterr().out)


def test_doctor_reports_a_broken_library_and_other_commands_suggest_doctor(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('numpy.core.multiarray failed to import')")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    processes = [
        subprocess.run(["xfeat-ros", command], env=env, capture_output=True, text=True)
        for command in ("doctor", "compare")
    ]
    assert [process.returncode for process in processes] == [1, 1]
    assert re.search(r"FAIL +cv2.*\n.*'numpy<2'", processes[0].stdout)
    assert processes[1].stderr.endswith("`xfeat-ros doctor` checks the installation.\n")


def test_coverage_version_that_breaks_numba_is_reported_with_a_fix(tmp_path):
    (tmp_path / "numba.py").write_text("raise AttributeError(\"module 'coverage' has no attribute 'types'\")")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    process = subprocess.run(["xfeat-ros", "doctor"], env=env, capture_output=True, text=True)
    assert re.search(r"FAIL +numba.*\n.*pip install 'coverage>=7.6.1'", process.stdout)


def test_minimum_versions_match_the_requirements_file():
    text = (Path(__file__).parents[2] / "requirements/library.txt").read_text()
    assert set(re.findall(r"^(\w+)>=([\d.]+)", text, re.MULTILINE)) <= {
        *doctor.LIBRARIES.values(),
        tuple(doctor.COVERAGE_REQUIREMENT.split(">=")),
    }
