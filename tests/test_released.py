"""What an earlier release stored opens whole."""

import shutil
from pathlib import Path

import pytest

import autotune
from autotune import documents
from autotune.machine import resources

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path, monkeypatch):
    source = Path(__file__).parent / "support" / "released"
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    document = documents.read(Path("tuned.yaml"))
    monkeypatch.setattr(resources, "identity", lambda: document["machine"])
    return document


def test_a_tuned_file_of_format_1_is_reused_with_no_search(stored):
    before = Path("tuned.yaml").read_bytes()
    settings = autotune.load_or_search("tuned.yaml", "config.yaml")
    assert stored["settings"].items() <= settings.model_dump().items()
    assert Path("tuned.yaml").read_bytes() == before


def test_a_saved_search_of_format_1_resumes_with_every_trial(stored):
    journal = Path("search.jsonl").rename("tuned.yaml.journal").read_text()
    result = autotune.search("config.yaml", output="tuned.yaml", resume=True, budget=10)
    kept = [t for t in result.trials if t.finished_at.strftime("%H:%M:%S.%f") in journal]
    assert len(kept) == journal.count('"finished_at"') > 3
