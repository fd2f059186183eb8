"""The GPU check's own mechanics. Its stages that run tests are left to those tests."""

import json
import os
import subprocess
import sys

import pytest

from bench import gpu_check
from tests.helpers import ROOT, eventually, running


def check(out, *flags):
    command = [sys.executable, ROOT / "bench/gpu_check.py", out, *flags]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )


@pytest.mark.slow
def test_several_calls_make_one_report_and_a_stage_that_is_out_of_time_is_not_ok(tmp_path):
    assert (run := check(tmp_path, "--rehearse", "--stages", "layers")).returncode == 0, (
        run.stdout + run.stderr
    )
    assert (
        check(tmp_path, "--rehearse", "--stages", "pi05", "kernels", "--seconds", "0").returncode
        == 1
    )
    stages = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert [(each["name"], each["status"]) for each in stages] == [
        ("kernels", "not run"),
        ("layers", "ok"),
        ("pi05", "not run"),
    ]
    page = (tmp_path / "report.md").read_text()
    assert "A rehearsal" in page and "| True | True |" in page


def test_without_a_gpu_it_does_not_pass_off_the_simulated_one_for_real(tmp_path):
    run = check(tmp_path)
    assert run.returncode == 1 and "torch sees no GPU" in run.stderr
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize(
    ("ending", "budget", "status"), [("exit 3", 60, "failed"), ("wait", 0.01, "timeout")]
)
def test_a_stage_that_fails_or_overruns_keeps_its_figures_and_leaves_no_process(
    tmp_path, monkeypatch, ending, budget, status
):
    wait = subprocess.Popen.wait

    def wait_once_it_has_written(process, timeout=None):
        assert eventually((tmp_path / "log").read_text)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_it_has_written)
    record = """echo '["children", {"pid": '$!'}]' >>"$GPU_CHECK_FIGURES\""""
    script = f"sleep 600 & {record}; echo why; {ending}"
    result, log = gpu_check.run_stage(["sh", "-c", script], dict(os.environ), budget, tmp_path)
    assert (result["status"], log) == (status, "why\n")
    assert eventually(lambda: not running(result["figures"]["children"][0]["pid"]))
