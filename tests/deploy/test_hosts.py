"""The systemd units."""

import subprocess

from tests.harness import HEARTBEAT, ROOT, need


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    for unit in (ROOT / "deploy/systemd").glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/heartbeat/bin/heartbeat", HEARTBEAT))
    units = [tmp_path / "heartbeat-monitor.service", tmp_path / "heartbeat-agent@trainer.service"]
    result = subprocess.run([need("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "heartbeat" not in result.stderr
