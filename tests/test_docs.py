"""The manual's `bash` and `python` blocks, run page by page with a tiny model in place of the real one."""

import csv
import glob
import importlib
import json
import re
import shlex
import shutil
import sys
import sysconfig
import zlib
from pathlib import Path

import pytest
import tiny

from cgpo_lightning.cli import main
from cgpo_lightning.models.source import ModelSource

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"(?ms)^```(bash|python)\n(.*?)^```", page.read_text())


def run_shell(script):
    for name, content, line in re.findall(
        r"(?ms)^cat > (\S+) <<'END'\n(.*?)^END$|^([^\n]+)$", script.replace("\\\n", "")
    ):
        if name:
            Path(name).write_text(content)
            continue
        program, *arguments = (
            max(glob.glob(word)) if "*" in word else word for word in shlex.split(line, comments=True)
        )
        assert program == "cgpo"
        main(arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, llama, monkeypatch):
    create = ModelSource.__init__
    monkeypatch.setattr(
        ModelSource, "__init__", lambda self, name, **k: create(self, llama if "SmolLM2" in name else name, **k)
    )
    # A random model is never right, which would leave rollouts with nothing to prefer.
    tiny.replace_grader(monkeypatch, lambda texts: [zlib.crc32(text.encode()) % 2 == 0 for text in texts])
    monkeypatch.setattr("cgpo_lightning.settings._rounds", lambda data, _: min(data.rounds, 2))  # more take longer
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for language, code in blocks(page):
        importlib.invalidate_caches()
        run_shell(code) if language == "bash" else exec(code, {})
    assert [path for path in Path().iterdir() if path.name != "cache"]


def test_the_sql_checker_compares_rows():
    files = dict(re.findall(r"(?ms)^cat > (\S+) <<'END'\n(.*?)^END$", (ROOT / "docs/tasks.md").read_text()))
    exec(files["sql_task.py"], scope := {})
    row = next(csv.DictReader(files["sql.csv"].splitlines()))
    endless = "SELECT count(*) FROM " + ", ".join(f"users AS u{n}" for n in range(40))
    wrong = ["DROP TABLE users; -- 30", "SELECT name FROM users", "SELECT nonsense", endless]
    assert scope["check"]("```sql\nselect name from users where age >= 31;\n```", row)
    assert not any(scope["check"](response, row) for response in wrong)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.skipif(
    not (shutil.which("g++") and Path(sysconfig.get_config_h_filename()).with_name("Python.h").exists()),
    reason="torch.compile on a CPU needs g++ and Python's headers",
)
def test_the_doctor_passes_at_toy_size_and_names_what_it_skipped():
    tiny.finish(
        tiny.start(ROOT / "tools/gpu_check.py", "--device=cpu", f"--results={Path.cwd()}/results.json", cold=True)
    )
    [result] = json.loads(Path("results.json").read_text()).values()
    assert len(re.findall(r"(?m)^ok ", result["output"])) == 9
    assert set(re.findall(r"(?m)^skipped (.*?)  ", result["output"])) == {
        "attention: PyTorch flash",
        "attention: flash-attn",
        "decoding: CUDA graphs",
    }
