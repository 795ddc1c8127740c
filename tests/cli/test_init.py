import re

import pytest

from autotune import config
from autotune.cli import init
from autotune.errors import ConfigError

SCRIPT = """
raise SystemExit("this script must not be run")

class Block(nn.Module):
    def __init__(self, width): ...
class Rows(Dataset):
    def __init__(self, count: int = 10): ...
def make_model(width: int = 64) -> nn.Module:
    return Block(width)
def make_dataset():
    return Rows()
def make_val_dataset():
    return Rows(2)
def accuracy(output, target): ...
def step(model, batch): ...
def train_model():
    step(make_model(), None).backward()
    return 1
def main():
    train_model()
"""


def drafted(tmp_path, source, name="train.py", target="config.yaml"):
    script, target = tmp_path / name, tmp_path / target
    for path in (script, target):
        path.parent.mkdir(exist_ok=True)
    script.write_bytes(source if isinstance(source, bytes) else source.encode())
    init.write(script, target)
    return target


def test_draft_lists_the_script_and_loads_with_its_guesses(tmp_path):
    target = drafted(tmp_path, SCRIPT)
    job = config.load(target).config
    assert job.model.factory == "train.py:make_model"
    assert job.dataset.factory == "train.py:make_dataset"
    assert job.step.factory == "train.py:step"
    assert "def make_model(width: int=64) -> nn.Module" in target.read_text()
    assert "class Block(width), from nn.Module" in target.read_text()


def test_classes_are_guessed_when_they_need_no_arguments(tmp_path):
    source = """
class Encoder(nn.Module): ...
class Classifier(L.LightningModule): ...
class Digits(L.LightningDataModule): ...
class FocalLoss(nn.Module): ...
def train_step(model, batch):
    model(batch).backward()
"""
    job = config.load(drafted(tmp_path, source)).config
    assert (job.model.factory, job.dataset.factory) == ("train.py:Classifier", "train.py:Digits")
    assert job.step is None


@pytest.mark.parametrize("name", ["src/train.py", "my #1: run.py", "odd\nname é.py"])
def test_references_are_relative_to_the_config(tmp_path, name):
    job = config.load(drafted(tmp_path, SCRIPT, name, "configs/job.yaml")).config
    assert job.model.factory == f"../{name}:make_model"


def test_every_commented_option_is_a_real_one(tmp_path):
    target = drafted(tmp_path, SCRIPT)
    head, options = target.read_text().split("# The rest is optional.")
    target.write_text(head.replace("\n  # ", "\n  ") + re.sub(r"(?m)^# ", "", options))
    job = config.load(target).config
    assert job.epochs == 10 and job.search["num_workers"] == (0, 2, 4)


def test_without_guesses_loading_says_what_to_fill_in(tmp_path):
    target = drafted(tmp_path, "x = 1\n")
    with pytest.raises(ConfigError, match=r"(?s)model: is missing.*dataset: is missing"):
        config.load(target)


@pytest.mark.parametrize(
    ("ending", "warns"),
    [
        ("main()", True),
        ("for batch in loader:\n    loss.backward()", True),
        ("L.Trainer(max_epochs=1).fit(model)", True),
        ("if __name__ == '__main__':\n    main()", False),
        ("model = make_model()\nscaler.fit(rows)", False),
    ],
)
def test_training_at_import_gets_a_warning(tmp_path, ending, warns):
    assert ("WARNING" in drafted(tmp_path, SCRIPT + ending).read_text()) == warns


def test_script_is_read_in_the_encoding_that_it_declares(tmp_path):
    source = "# coding: latin-1\ndef modèle(): ...\n".encode("latin-1")
    assert "def modèle()" in drafted(tmp_path, source).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("source", "cause"), [(b"x = 1\ndef (", "line 2"), (b"\0", "null"), (b"'\xff'", "utf-8")]
)
def test_a_broken_script_is_a_config_error_and_writes_nothing(tmp_path, source, cause):
    with pytest.raises(ConfigError, match=cause):
        drafted(tmp_path, source)
    assert not (tmp_path / "config.yaml").exists()


def test_missing_paths_are_config_errors(tmp_path):
    with pytest.raises(ConfigError, match="cannot be read"):
        init.draft(tmp_path / "train.py", tmp_path / "config.yaml")
    drafted(tmp_path, SCRIPT)
    with pytest.raises(ConfigError, match="cannot be written"):
        init.write(tmp_path / "train.py", tmp_path / "nowhere" / "config.yaml")


def test_an_existing_file_is_never_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ConfigError, match="choose another name"):
        drafted(tmp_path, SCRIPT)
    assert (tmp_path / "config.yaml").read_text() == "mine"
