"""The manual's code, as users run it."""

from tests.commands import ROOT
from tests.test_docs import blocks


def test_the_code_in_the_manual_runs_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks((ROOT / "docs" / "gan-memory.md").read_text()):
        exec(code, names)
    assert names["memory"].tasks == ["flowers", "cats", "birds", "owls"]
    assert len(names["images"]) == 32 and names["labels"][:8].min() >= 8
