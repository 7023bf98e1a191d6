import shutil
import subprocess
from pathlib import Path

from click.testing import CliRunner

from armlet.tools.kernel_diff import main

ROOT = Path(__file__).resolve().parents[2]


def test_only_the_kernels_that_a_commit_changed_are_listed(tmp_path, monkeypatch, classifier):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words], check=True)

    for folder in ("runtime", "backends"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "old")
    kernel = tmp_path / "backends/neon/kernels/elementwise.py"
    kernel.write_text(kernel.read_text().replace("loop(begin, end, f.together)", "loop(begin, end, 2)"))
    git("commit", "-qam", "new")
    result = CliRunner().invoke(main, ["HEAD~", "HEAD", str(classifier)])
    *changed, total = result.output.splitlines()
    assert result.exit_code == 1 and len(changed) == 1 and "normalise" in changed[0], result.output
    assert total.startswith("1 of ") and not total.startswith("1 of 1 ")
