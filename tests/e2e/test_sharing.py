"""Real jobs with credentials in their source and their errors."""

import subprocess
import sys

from tests.support import jobs
from tests.support.fake_credentials import HF_TOKEN, PASSWORD, leaked

FAILS = f'raise OSError("no shard at https://alice:{PASSWORD}@data.example.com/x.tar for {HF_TOKEN}")'


def leaks(text):
    return leaked(HF_TOKEN[3:], text) + leaked(PASSWORD, text)


def test_the_run_folder_gets_a_masked_report_and_the_console_a_redacted_one(tmp_path):
    script = jobs.script(tmp_path, f"os.close(2)\nif rank == 1:\n    {FAILS}\ndist.barrier()\n")
    result = jobs.run(tmp_path, jobs.ranks(2, script), "--redact", "--timeout", "2m")
    ours = result.err + (tmp_path / "report.json").read_text()

    assert result.first["places"][0]["host"].startswith("host-") and "job.py:" in result.err
    assert not leaks(ours) and [word for word in ("raise OSError", "example.com", str(tmp_path)) if word in ours] == []
    for name in ("report.txt", "report.json"):
        saved = (result.run / name).read_text()
        assert not leaks(saved) and "raise OSError" in saved and "alice:***@data.example.com" in saved


def test_the_pytest_plugin_masks_its_failure_and_its_summary(tmp_path):
    script = jobs.script(tmp_path, f"if rank == 0:  # {HF_TOKEN}\n    dist.barrier()\ndist.all_reduce(torch.ones(1))\n")
    test = f"import subprocess\ndef test_job():\n    subprocess.run({jobs.ranks(2, script)!r})\n"
    (tmp_path / "test_job.py").write_text(test)
    options = ["--hangdoctor", "--hangdoctor-timeout=2m", "--hangdoctor-confirm=0s", "--hangdoctor-dir=runs"]
    on_github = jobs.environment(GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"))
    environment = {name: value for name, value in on_github.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", *options]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=jobs.DEADLINE_S).stdout

    (page,) = tmp_path.glob("runs/*/report.html")
    for text in (output.decode(), (tmp_path / "summary.md").read_text(), page.read_text()):
        assert not leaks(text) and "# hf_***" in text
