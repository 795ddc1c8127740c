"""Checks the gallery's rounds, tables and verdicts, with scripted runs in place of processes."""

from importlib import import_module
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PRINTED = "RESULT [1.0]\nWEIGHTS abc\n"
CLOSING = "autotune: In force: num_threads: 1.\nautotune: Whole run: about 2.2x the speed of python"


@pytest.fixture
def gallery(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("gallery")


@pytest.fixture
def runs(gallery, monkeypatch):
    """Script the runs, and return a list that gains the contender and the folder of each."""
    seen = []

    def run(name, folder, start=(), steps=None, own_caches=False):
        folder.mkdir(parents=True)
        seen.append(("untimed", folder))

    def race(commands):
        seen.extend((contender, command.folder) for contender, command in commands.items())
        seconds = {"python": 12, "expert": 8, "first": 10, "second": 6}
        return {
            key: gallery.Outcome(0, seconds[key], PRINTED, CLOSING if key == "second" else "")
            for key in commands
        }

    monkeypatch.setattr(gallery, "run", run)
    monkeypatch.setattr(gallery, "race", race)
    return seen


def test_each_second_run_follows_one_first_run_also_after_a_cut(gallery, runs, tmp_path):
    results = tmp_path / "results.jsonl"
    gallery.collect_rounds({"dcgan": 20}, 1, results)
    results.write_text(results.read_text() + '\n{"name": "dcg')
    gallery.collect_rounds({"dcgan": 20}, 2, results)
    histories = {}
    for contender, folder in runs:
        histories.setdefault(folder, []).append(contender)
    assert list(histories.values()) == [
        ["untimed", "second"],
        ["python", "expert", "python", "expert"],
        ["first", "second"],
        ["first"],
    ]


def test_rounds_of_another_length_are_not_mixed_in(gallery, runs, tmp_path):
    gallery.collect_rounds({"dcgan": 20}, 1, tmp_path / "results.jsonl")
    assert gallery.collect_rounds({"dcgan": 40}, 0, tmp_path / "results.jsonl") == {"dcgan": []}


def test_the_tables_set_the_printed_gain_beside_the_measured(gallery, runs, tmp_path, capsys):
    rounds = gallery.collect_rounds({"dcgan": 20}, 1, tmp_path / "results.jsonl")
    gallery.print_speeds(rounds)
    gallery.print_settings(rounds)
    tables = capsys.readouterr().out
    assert "| 12.0 s | 1.50x | 1.20x | 2.00x | 1.33x | none | 2.20x (+10%) |" in tables
    assert "| num_threads: 1 |" in tables


def test_the_fastest_candidate_that_finishes_is_picked(gallery, monkeypatch, tmp_path):
    outcomes = [
        gallery.Outcome(0, 5, PRINTED, "MAIN 3.0"),
        gallery.Outcome(0, 9, PRINTED, "MAIN 2.0"),
        gallery.Outcome(1, 1, "", "MAIN 1.0"),
    ]
    monkeypatch.setattr(import_module("edits.dcgan"), "CANDIDATES", ["slow", "fast", "broken"])
    monkeypatch.setattr(gallery, "race", lambda commands: dict(zip(commands, outcomes)))
    assert gallery.pick_edits("dcgan", tmp_path) == "fast"


@pytest.mark.parametrize("odd", [None, 0, 1, 2, 3])
def test_exact_fails_if_any_run_ends_with_other_weights(gallery, monkeypatch, odd):
    texts = [PRINTED.replace("abc", "def") if index == odd else PRINTED for index in range(4)]
    outcomes = [gallery.Outcome(0, 1, text, "") for text in texts]
    monkeypatch.setattr(gallery, "run_in_order", lambda *_: outcomes)
    assert gallery.check_exact("dcgan", 20)[0] == (odd is None)


def test_exact_fails_without_digests(gallery, monkeypatch):
    outcomes = [gallery.Outcome(0, 1, "RESULT [1.0]", "")] * 4
    monkeypatch.setattr(gallery, "run_in_order", lambda *_: outcomes)
    assert not gallery.check_exact("dcgan", 20)[0]


def test_a_rewrite_that_no_longer_matches_its_program_is_refused(gallery):
    with pytest.raises(ValueError, match="no longer has"):
        import_module("expert").rewrite("loss.backward()", {"optimizer.step()": ""})
