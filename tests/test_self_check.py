"""`python -m pallasnorm`."""

import dataclasses
import subprocess
import sys

import jax
import pytest

import pallasnorm
from pallasnorm import __main__ as self_check


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_report(platform, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", platform)
    report = subprocess.check_output([sys.executable, "-m", "pallasnorm"], text=True)
    assert f"pallasnorm {pallasnorm.__version__}" in report
    assert f"jax {jax.__version__}" in report
    assert ("No GPU" in report) == ("% of the roof" not in report) == (platform == "cpu")
    assert report.endswith("6 of 6 checks passed.\n")


def test_a_wrong_result_and_an_error_are_reported(monkeypatch, capfd):
    right = dataclasses.replace(self_check._CHECKS["rms_norm"], shape=(2, 4, 64))
    checks = {
        "wrong": dataclasses.replace(right, ours=pallasnorm.layer_norm),
        "broken": dataclasses.replace(right, ours=pallasnorm.group_norm),
        "right": right,
    }
    monkeypatch.setattr(self_check, "_CHECKS", checks)
    monkeypatch.setattr(self_check, "has_gpu", lambda: False)
    monkeypatch.setattr(sys, "argv", ["pallasnorm"])
    with pytest.raises(SystemExit, match="1"):
        self_check.main()
    verdicts = [line.split()[:2] for line in capfd.readouterr().out.splitlines()[-4:-1]]
    assert verdicts == [["FAILED", "wrong"], ["FAILED", "broken"], ["ok", "right"]]
