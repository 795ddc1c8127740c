import ast
import io
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from datetime import datetime, timezone

import matplotlib
import pytest
import torch

from autotune.config import Config
from autotune.records import (
    Curve,
    DataFacts,
    Diagnosis,
    Event,
    Facts,
    Machine,
    Setup,
    Split,
    StepFacts,
    Timing,
    Trial,
    Usage,
)
from autotune.report import html, plots, terminal, text
from autotune.settings import Settings
from autotune.tuned import Checks, Choice, Measured, Tuned
from autotune.tuner.outcome import Outcome

HOSTILE = "<script>document.title='x'</script> [bold]loud[/bold] [/oops] :smile: {{ 7 * 7 }}"
CONTROLS = "\x1b]0;title\x07\x9b2J\r\udc80"
BASELINE = Settings(device="cuda")
SCALED = {"batch_size": 128, "batch_scale": 4, "lr": 2e-3, "lr_scale": 2}
TUNED = BASELINE.replace(**SCALED, num_workers=4, cuda_graph=True, persistent_workers=True)
JOB = {"model": "train.py:make_model", "dataset": "train.py:make_dataset"}


def trial(speed, status="ok", reason="", **changes):
    timing = Timing(speed) if speed else None
    return Trial(BASELINE.replace(**changes), status, datetime.now(timezone.utc), reason, timing)


def outcome(settings=TUNED, setup=None, measured=None, note="No bf16: the GPU lacks it.", **keys):
    before = Split(loader_s=0.0062, copy_s=0.0002, step_s=0.0016, total_s=0.008, batch_size=32)
    after = Split(loader_s=0.0064, copy_s=0.0005, step_s=0.0009, total_s=0.0067, batch_size=128)
    figures = {"samples_per_s": 19_200, "baseline_samples_per_s": 4000, "speedup": 4.8}
    figures |= {"speedup_interval": (4.6, 5.0), "confirmed": True, "setup_s": 1.4}
    figures |= {"job_s": 261, "baseline_job_s": 1250}
    usage = Usage((100, 4, 2, 6, 1, 3, 2, 2), 2**30, 6.0, 600 * 2**20, 80.0)
    return Outcome(
        tuned=Tuned(
            settings=settings,
            measured=Measured(**figures | (measured or {})),
            checks=Checks(data="passed", numerics="not_needed", learning="passed"),
            same_batch=Choice(settings=BASELINE, measured=Measured(speedup=3, samples_per_s=12e3)),
            notes=[note],
        ),
        config=Config(**JOB | keys),
        facts=Facts(
            Machine("Xeon Gold 6338", 8, gpus=("Tesla T4",)),
            setup or Setup(),
            DataFacts(),
            StepFacts(),
            BASELINE,
            Timing(4000, usage=usage),
            before,
        ),
        trials=[
            trial(4000),
            trial(7600, num_workers=2),
            trial(15_100, num_workers=4, batch_size=64),
            trial(19_900, **TUNED.changes_from(BASELINE)),
            trial(11_000, "pruned", num_workers=8, batch_size=64),
            trial(25_000, "rejected", "The loss ended 9 % higher.", batch_size=512),
            trial(None, "out_of_memory", note, batch_size=4096),
        ],
        search_s=95,
        before=Diagnosis("data", ["Reading a sample takes 0.19 ms. Add workers."], 4.4, before),
        after=Diagnosis("data", ["train.py:31 takes 71 % of the loader's time.", note], 4.8, after),
        usage=Usage((62, 98, 97, 99, 96, 8, 5, 4), 3 * 2**30, 14.0, 700 * 2**20, 96.0),
        worth={"num_workers": 3.4, "cuda_graph": 1.12, "batch_size": 1.6},
        curves=[
            Curve(which, seed, tuple((n * 4000, lag / (n + 1) + seed / 30) for n in range(9)))
            for which, lag in ((BASELINE, 2.0), (TUNED, 2.2))
            for seed in (1, 2)
        ],
    )


def bare():
    """Nothing won, and nothing optional was measured."""
    full = outcome()
    facts = replace(full.facts, timing=Timing(4000))
    tuned = Tuned(settings=BASELINE, measured=Measured(baseline_samples_per_s=4000))
    return Outcome(tuned, full.config, facts, [], 3.0, full.before)


def test_changes_come_in_order_of_worth():
    changes = text.changes(outcome())
    assert changes[0] == ("num_workers", "0", "4", 3.4)
    assert ("lr", "0.001", "0.002", None) in changes


def test_a_scripts_figures_say_what_its_whole_loop_gains():
    with_rollouts = replace(outcome(measured={"speedup": 1.5}), step_share=0.2)
    assert "20% of the loop, so they make the loop about 1.10x" in str(text.summary(with_rollouts))
    assert "of the loop" not in str(text.summary(outcome()))


def test_headline_says_how_far_to_trust_the_figure():
    assert text.headline(outcome()) == "4.80x the baseline's speed (4.60x to 5.00x)"
    assert "unconfirmed" in text.headline(outcome(measured={"confirmed": False}))
    assert "extrapolated" in str(text.summary(outcome(measured={"extrapolated": True})))
    assert "Nothing clearly" in str(text.summary(outcome(measured={"speedup_interval": (0.9, 2)})))
    assert text.headline(bare()) == "Only the baseline was timed"
    tried = replace(bare(), trials=outcome().trials)
    assert text.headline(tried) == "Nothing clearly beat the baseline"


@pytest.mark.parametrize(
    ("job_s", "words"), [(261, "in the first run"), (1210, "after 3 runs"), (1250, "does not pay")]
)
def test_job_time_says_when_the_search_pays_for_itself(job_s, words):
    training, search = text.job_time(outcome(measured={"job_s": job_s}))
    assert words in search and "leaves out start-up, validation" in training


def make_model(width=3):
    return torch.nn.Linear(width, 1)


def make_dataset():
    return torch.utils.data.TensorDataset(torch.randn(20, 3), torch.randn(20, 1))


def step(model, batch, weight=1):
    return weight * (model(batch[0]) - batch[1]).square().mean()


def make_scheduler(optimizer, total):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total)


def make_optimizer(model, lr):
    return torch.optim.SGD(model.parameters(), lr)


@pytest.mark.parametrize(
    "keys",
    [
        {"step": {"factory": "train.py:step", "args": {"weight": 2}}, "clip_norm": 0.5},
        {"loss": "torch.nn:MSELoss", "optimizer": "torch.optim:AdamW", "epochs": 2},
        {"loss": torch.nn.functional.mse_loss, "optimizer": torch.optim.SGD, "model": make_model},
        {"step": step, "optimizer": "train.py:make_optimizer", "loader": {"drop_last": True}},
        {"step": step, "optimizer": {"factory": "torch.optim:SGD", "args": {"lr": 0.1}}},
        {"step": lambda m, b: 0, "loader": {"sampler": "torch.utils.data:RandomSampler"}},
        {"step": step, "scheduler": make_scheduler, "scheduler_interval": "update", "epochs": 3},
        {"step": step, "scheduler": make_scheduler, "scheduler_interval": "epoch", "epochs": 3},
    ],
)
def test_pasted_lines_train(tmp_path, keys):
    settings, path = Settings(batch_size=4, accumulate=2), tmp_path / 'it\'s "tuned".yaml'
    Tuned(settings=settings).save(path)
    functions = (make_model, make_dataset, step, make_scheduler, make_optimizer)
    names = {function.__name__: function for function in functions}
    exec(text.paste_lines(outcome(settings, **keys), str(path)), names)
    assert names["train_loss"].isfinite()
    assert not names["train_step"].flush()
    if scheduler := names.get("scheduler"):
        assert scheduler.last_epoch == scheduler.total_steps


def run_in_a_function(lines, **names):
    exec(f"def main():\n{textwrap.indent(lines, '    ')}\n    return locals()", names)
    return names["main"]()


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Tuned(settings=(settings := Settings(batch_size=4, accumulate=2))).save("tuned.yaml")
    return settings


@pytest.mark.parametrize("interval", ["update", "epoch"])
def test_pasted_lines_hide_no_factory_and_stop_at_max_updates(tuned, interval):
    factories = {"model": make_model, "dataset": make_dataset, "optimizer": make_optimizer}
    factories |= {"scheduler": make_scheduler}
    keys = {name: f"train.py:{name}" for name in factories}
    keys |= {"step": "train.py:train_step", "scheduler_interval": interval, "max_updates": 7}
    lines = text.paste_lines(outcome(tuned, **keys), "tuned.yaml")
    found = run_in_a_function(lines, **factories, train_step=step)
    assert found["tuned_train_step"].state_dict()["updates"] == 7
    assert found["tuned_scheduler"].last_epoch == (7 if interval == "update" else 3)


@pytest.mark.slow
@pytest.mark.parametrize("in_module", [True, False])
def test_pasted_lines_keep_a_lightning_jobs_validation(tuned, in_module):
    import lightning

    validated = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_model()

        def training_step(self, batch):
            assert len(batch[0]) == 4
            return step(self.net, batch)

        def validation_step(self, batch):
            validated.append(self.global_step)

        def configure_optimizers(self):
            return make_optimizer(self, 0.1)

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(make_dataset(), 10, shuffle=True)

        val_dataloader = train_dataloader

    keys = {"model": "a.py:Model", "loop": "lightning", "max_updates": 7}
    if in_module:
        keys |= {"dataset": "a.py:Data"}
        keys["setup"] = Setup(implied={"num_workers": 0}, data_module=True)
    else:
        keys["validation"] = "a.py:make_dataset"
    lines = text.paste_lines(outcome(tuned, **keys), "tuned.yaml")
    found = run_in_a_function(lines, Model=Model, Data=Data, make_dataset=make_dataset)
    assert found["trainer"].global_step == 7 and {3, 6} <= set(validated)


@pytest.mark.slow
def test_pasted_lines_give_accelerate_a_loader_that_it_prepares(tuned):
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderShard

    lines = text.paste_lines(outcome(tuned, Setup(accelerate=True), loop="own"), "tuned.yaml")
    loader = run_in_a_function(lines, make_model=make_model, make_dataset=make_dataset)["loader"]
    assert isinstance(Accelerator(cpu=True).prepare(loader), DataLoaderShard)


def test_pasted_lines_keep_a_loader_that_makes_its_own_batches(tuned):
    result = outcome(tuned, Setup(own_loader=True), step="a.py:step", epochs=3)
    names = {"make_model": make_model, "make_dataset": lambda: [make_dataset()[:5]] * 2}
    found = run_in_a_function(text.paste_lines(result, "tuned.yaml"), **names, step=step)
    assert found["train_step"].state_dict()["updates"] == 3


@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({"sampler": [5, 3, 1], "collate_fn": tuple}, [(5, 3), (1,)]),
        ({"batch_sampler": [[0], [4, 2, 1]], "collate_fn": tuple}, [(0,), (4, 2, 1)]),
        ({"batch_size": None}, list(range(6))),
    ],
)
def test_pasted_lines_keep_the_order_and_collation_of_a_dataloader(tmp_path, options, batches):
    settings, path = Settings(batch_size=2), tmp_path / "tuned.yaml"
    Tuned(settings=settings).save(path)
    loader = torch.utils.data.DataLoader(list(range(6)), **options)
    setup = Setup(implied={"num_workers": 0}, shuffles=False, own_batches="sampler" not in options)
    names = {"loader": loader, "make_model": make_model}
    exec(text.paste_lines(outcome(settings, setup, dataset=loader, loop="own"), str(path)), names)
    assert names["loader"] is loader and list(names["tuned_loader"]) == batches


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"max_updates": 800}, ["round(800 / settings.batch_scale)", "same_batch=True"]),
        ({"setup": Setup(own_optimizer=True)}, ["autotune.scale_lr(optimizer, settings)"]),
        ({"setup": Setup(shuffles=False)}, ["shuffle=False"]),
        ({"setup": Setup(stream=True)}, ["make_loader(dataset, settings)"]),
        ({"model": {"factory": "a.py:Net", "args": {"f": len, "a-b": 1}}}, ["Net(f=f, **{"]),
        (
            {
                "loop": "lightning",
                "setup": Setup(implied={"num_workers": 0}, data_module=True, own_batches=True),
            },
            ["datamodule=data", "collate_fn=source.collate_fn"],
        ),
        ({"loop": "own"}, ["autotune.apply(settings)", "autocast(settings):", "lr_scale"]),
        ({"update": "train.py:make_update"}, ["update = make_update(model)", "update(batch)"]),
        (
            {"loop": "lightning"},
            [
                "DataLoader(dataset, shuffle=True, **autotune.loader_kwargs(settings))",
                "Trainer(**autotune.lightning_kwargs(settings))",
            ],
        ),
        (
            {"loop": "transformers", "loader": {"collate_fn": "train.py:pad"}},
            ["with_callback=True", "[autotune.transformers_callback(settings)]", "collator=pad"],
        ),
    ],
)
def test_pasted_lines_fit_the_job(keys, expected):
    lines = text.paste_lines(outcome(**keys), "tuned.yaml")
    ast.parse(lines)
    assert [words for words in expected if words not in lines] == []


def test_result_goes_to_stdout_with_code_that_can_be_copied(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    result = outcome(note=HOSTILE + CONTROLS)
    terminal.show(result, "tuned.yaml")
    out, err = capsys.readouterr()
    assert out.endswith(text.paste_lines(result, "tuned.yaml") + "\n") and not err
    assert "4.80x" in out and "3.40x" in out and "train.py:31" in out and HOSTILE in out
    assert not set(out) & set("\x1b\x07\x9b\r")


def test_result_prints_where_only_ascii_can(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    terminal.show(outcome(note="naïve"), "é.yaml")
    terminal.show(bare(), "tuned.yaml")
    assert b"na\\xefve" in sys.stdout.buffer.getvalue()


def test_diagnosis_shows_the_bottleneck_the_split_and_the_findings(capsys):
    terminal.show_diagnosis(outcome().before)
    out = capsys.readouterr().out
    assert "Bottleneck: data" in out and "6.2 ms" in out and "Add workers." in out


def report_progress():
    streams = sys.stdout, sys.stderr
    with terminal.ProgressDisplay(120) as progress:
        assert (sys.stdout, sys.stderr) == streams
        progress(Event("stage", "Searching [red]"))
        progress(Event("trial", "num_workers: 2", trial(7600)))
        progress(Event("trial", "batch_size: 512", trial(9000, "rejected", "It learns less.")))
        progress(Event("note", HOSTILE + CONTROLS))


def test_progress_is_plain_lines_off_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as a Jupyter kernel does
    report_progress()
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 4 and "\x1b" not in err
    assert "7,600 samples/s (num_workers: 2)" in err and "It learns less." in err and HOSTILE in err


def test_progress_is_a_live_bar_on_a_terminal(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    report_progress()
    shown = screen.getvalue()
    assert "/2:00  2 trials  best 7,600/s" in shown and "Searching [red]" in shown
    assert HOSTILE in shown and "\x07" not in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # the cursor is back


def test_throughput_is_the_best_usable_trial_at_each_value():
    assert plots.best_speeds(outcome(), "batch_size") == {32: 7600, 64: 15_100, 128: 19_900}


def test_page_leaves_out_what_it_has_no_data_for():
    page = html.page(bare(), "tuned.yaml")
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Paste into your training script",
        "Where the time goes",
    ]
    assert "None" not in page
    page = html.page(replace(bare(), usage=Usage((50, 50), 2**30)), "tuned.yaml")
    assert "Peak memory" in page and "GPU" not in page


def test_page_shows_code_as_code_and_a_scripts_timeline():
    result = outcome(note="Use `cache: <none>`.")
    before = replace(result.before, timeline={"forward": 0.25, "evaluation": 0.75})
    page = html.page(replace(result, before=before, edits=[]), "tuned.yaml")
    assert "Use <code>cache: &lt;none&gt;</code>." in page
    assert re.search(r"(?s)evaluation</td>.*6 ms.*75 %", page)


def test_page_survives_a_run_that_diverged():
    points = ((0, 2.0), (100, 1e30), (200, float("inf")), (300, float("nan")))
    assert "<svg" in plots.learning(replace(outcome(), curves=[Curve(TUNED, 0, points)]))


def test_page_neither_uses_nor_changes_the_callers_plot_style():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        assert "30px" not in html.page(bare(), "tuned.yaml")
        assert dict.__eq__(matplotlib.rcParams, before)


def test_reports_import_nothing_heavy():
    code = (
        "import sys, autotune.report.html, autotune.report.terminal;"
        "print({'torch', 'optuna', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.fixture
def tab():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_page(viewport={"width": 360, "height": 740})
        browser.close()


def test_page_in_a_browser(tab, tmp_path):
    result = outcome(note=HOSTILE + CONTROLS + "/a_long_path" * 30, step="train.py:step")
    path, requests, errors = tmp_path / "report.html", [], []
    path.write_text(html.page(result, "</pre><img src=x>.yaml"), encoding="utf-8")
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: errors.append(message.text))
    tab.goto(path.as_uri())
    assert requests == [path.as_uri()] and not errors
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.locator("script, img").count() == 0 and tab.locator("svg").count() == 5
    for section in ("#notes", "#time", "#trials"):
        assert HOSTILE in tab.inner_text(section)
    assert "20 mJ" in tab.inner_text("#use") and "5 mJ" in tab.inner_text("#use")

    def colours(scheme):
        tab.emulate_media(color_scheme=scheme)
        page = tab.evaluate("getComputedStyle(document.body).backgroundColor")
        return page, tab.evaluate("getComputedStyle(document.querySelector('svg text')).fill")

    assert all(light != dark for light, dark in zip(colours("light"), colours("dark")))

    style = "getComputedStyle(document.querySelector('h1')).fontSize"
    tab.goto("about:blank")
    tab.set_content("<h1>Notebook</h1>")
    own = tab.evaluate(style)
    tab.set_content("<h1>Notebook</h1>" + html.notebook(result, "tuned.yaml"))
    assert tab.evaluate(style) == own
    assert "4.80x" in tab.frame_locator("iframe").locator("h1").inner_text()
