"""Config files as people type them, and what they are told when one is wrong."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import ConfigError, config, documents

REQUIRED = "model: train.py:make_model\ndataset: train.py:make_dataset\n"
CLEAN = REQUIRED + "baseline:\n  lr: 0.001\n  autocast: bf16\nsearch:\n  compile: none  # café\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("mes expériences") / "job.yaml"

    def load(text, **keys):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        job = config.load(path, **keys)
        assert job.folder == path.parent
        return job.config

    return load


@pytest.mark.parametrize(
    "typed",
    [
        *(CLEAN.encode(codec) for codec in ("utf-8-sig", "utf-16")),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        *(CLEAN.replace("0.001", rate) for rate in ("1e-3", "1E-3", "'1e-3'", ".001")),
        *(CLEAN.replace("bf16", word) for word in ("BF16", "bfloat16", "torch.bfloat16")),
        *(CLEAN.replace("none", word) for word in ("off", "no", "None", "false", "[none, Off]")),
        CLEAN.replace("train.py:make_model", "{factory: 'train.py : make_model', args: }"),
        CLEAN + "loader:\n  # shuffle: true\nscheduler: none\nclip_norm: None\n",
        CLEAN + "loss_tolerance: 5 %\n",
        "---\n" + CLEAN + "learning_check: yes\n...\n",
    ],
    ids=lambda _: "",
)
def test_files_as_people_type_them_equal_clean_ones(load, typed):
    assert load(typed) == load(CLEAN)


@pytest.mark.parametrize(
    "reference", [r"C:\my runs\train.py:make", "D:/é/train.py:Net.build", "package.module:make"]
)
def test_references_may_hold_drive_letters_spaces_and_accents(load, reference):
    assert load(f"{REQUIRED}step: {reference}").step.factory == reference


@pytest.mark.parametrize(
    ("budget", "seconds"),
    [("90", 90), ("90s", 90), ("5m", 300), ("1h", 3600), ("1.5 Min", 90), ("1h 30m", 5400)],
)
def test_budgets(load, budget, seconds):
    assert load(f"{REQUIRED}budget: {budget}").budget == seconds


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("epoch: 3", ["epoch: unknown key", "Did you mean `epochs`?"]),
        ("batch_size: 3", ["batch_size: unknown key", "under `baseline`"]),
        ("baseline: {batchsize: 3}", ["baseline.batchsize", "`batch_size`"]),
        ("baseline: {batch_size: 0}", ["baseline.batch_size", "greater than", "found 0"]),
        ("baseline: {batch_size: true}", ["baseline.batch_size", "a number"]),
        ("baseline: {lr: .nan}", ["baseline.lr", "found nan"]),
        ("baseline: {device: gpu}", ["baseline.device", "cuda:N", "'gpu'"]),
        ("baseline: 32", ["baseline", "`key: value`"]),
        ("search: {workers: [0, 2]}", ["search.workers", "`num_workers`"]),
        ("search: {cache: [none, tape]}", ["search.cache", "'memory'", "'tape'"]),
        ("search: {cache: []}", ["search", "`cache` has no values"]),
        ("search: {lr: [0.1, 0.2]}", ["`lr` follows the batch size", "lr_scaling"]),
        ("loader: {shufle: true}", ["loader.shufle", "`shuffle`"]),
        ("loader: {shuffle: true, sampler: 'a.py:b'}", ["loader", "Keep one"]),
        ("step: train.py", ["step: expected `file.py:name`", "'train.py'"]),
        ("baseline: {lr: }", ["baseline.lr", "found None"]),
        ("step: {factory: 'a.py:b', rows: 3}", ["step.rows", "under `args`"]),
        ("step: {args: {}}", ["step.factory: is missing"]),
        ("step: a.py:b\nloss: a.py:c", ["`step` and `loss`", "Keep one"]),
        ("scheduler: a.py:b", ["scheduler_interval", "epoch or update"]),
        ("loop: lightning\nstep: a.py:b", ["`step` would not be used"]),
        ("budget: soon", ["budget", "5m", "'soon'"]),
        ("budget: 1:30", ["budget", "5m"]),
        ("loss_tolerance: 5", ["loss_tolerance", "less than 1"]),
        ("model: other.py:make", ["line 3", 'duplicate key "model"', "Keep one"]),
        ("baseline:\n\tlr: 1", ["line 4", "Indent with spaces"]),
        ('step: "C:\\src\\train.py:step"', ["line 3", "single quotes"]),
        ("epochs: !!python/name:math.pi", ["line 3", "tag"]),
        ("epochs: !!bool maybe", ["maybe"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_gives_the_file_the_key_the_cause_and_a_remedy(load, line, words):
    with pytest.raises(ConfigError) as error:
        load(REQUIRED + line)
    assert [word for word in ["job.yaml: ", *words] if word not in str(error.value)] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- model", "holds a list"),
        ("epochs: 1", r"model: is missing. Add.*\n.*dataset: is missing"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (b"PK\x03\x04\x00\x00", "YAML text"),
    ],
    ids=lambda _: "",
)
def test_a_file_that_is_no_config(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(ConfigError, match="cannot be read"):
            config.load(path)


TOO_MUCH = {
    "size": "# " + "x" * documents.MAX_BYTES,
    "depth": "a: " + "[" * 5000,
    "aliases": "a0: &a0 [1]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
    "cycle": "a: &a [*a]",
    "long_aliases": f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 1000}]",
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_limits_are_stated(load, kind):
    with pytest.raises(ConfigError, match=r"the limit of \d"):
        load(REQUIRED + TOO_MUCH[kind])


def test_ordinary_aliases_work(load):
    job = load(
        "model: m.py:m\ndataset: &data {factory: 'd.py:d', args: {rows: 9}}\n"
        "validation: {<<: *data, args: {rows: 2}}"
    )
    assert (job.validation.factory, job.validation.args) == ("d.py:d", {"rows": 2})


def test_keys_from_python_override_the_file_and_may_be_objects(load):
    job = load(CLEAN + "budget: 1h", budget=5, epochs=None, dataset=[1, 2], update=print)
    assert (job.budget, job.dataset.factory, job.loop) == (5, [1, 2], "own")


def test_reading_files_imports_no_torch():
    code = "import sys, autotune.config, autotune.tuned; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
references = st.fixed_dictionaries(
    {"factory": st.sampled_from(["train.py:make", r"C:\é #1\a.py:b", "torch.nn:MSELoss"])},
    optional={"args": st.dictionaries(st.text(), scalars | st.lists(scalars), max_size=3)},
)
rates = st.floats(1e-12, 1e3)
configs = st.fixed_dictionaries(
    {"model": references, "dataset": references},
    optional={
        "baseline": st.fixed_dictionaries({"lr": rates, "batch_size": st.integers(1)}),
        "search": st.fixed_dictionaries({"num_threads": st.lists(st.integers(1), min_size=1)}),
        "budget": rates,
        "learning_check": st.booleans(),
    },
)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(document=configs, codec=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_config_survives_a_round_trip(load, document, codec):
    original = config.load(**document).config
    text = documents.dumps(original.model_dump(mode="python"))
    assert load(text.encode(codec)) == original
