"""`costheta calibrate`."""

import pytest

from tests.support.command_runner import create_command_runner, parse_result_table


@pytest.fixture
def run_calibrate(monkeypatch, capsys, tmp_path):
    path = tmp_path / "labelled.csv"
    path.write_text("Score;correct\n0,9;yes\n0,8;yes\n0,7;\n0,2;no\n")
    run_command = create_command_runner(monkeypatch, capsys)
    return lambda *options: run_command("calibrate", str(path), "--label", "correct", *options)


def test_calibrate_command_reads_decimal_commas(run_calibrate):
    status, stdout, stderr = run_calibrate()
    assert (status, stdout.splitlines()[1]) == (0, "threshold,0.5,,")
    assert "1 skipped" in stderr and "--min-score 0.5" in stderr


def test_calibrate_command_prints_curve(run_calibrate):
    curve = parse_result_table(run_calibrate("--curve"), infer_schema=True)
    assert curve["recall"].to_list() == [0.5, 1, 1]
