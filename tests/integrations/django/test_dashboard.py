import subprocess
import sys
from pathlib import Path


def test_the_mounted_dashboard(tmp_path, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    command = [sys.executable, Path(__file__).with_name("dashboard_site.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert "All checked" in done.stdout, done.stderr
