import os
import subprocess
import sys

import datasets
import fused_kernels
import lightning
import pytest
import torch
import transformers
import yaml
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import autotune
from autotune import AutotuneWarning, Settings
from autotune.integrations.arguments import export
from autotune.integrations.lightning import AutotuneCallback
from autotune.tuned import Choice, Tuned

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("error::autotune.AutotuneWarning"),
]

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    environment = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def fused_updates(monkeypatch):
    return fused_kernels.watch(monkeypatch)


def tuned(**settings):
    Tuned(settings=Settings(**settings)).save("tuned.yaml")
    return autotune.load("tuned.yaml")


def images():
    return TensorDataset(torch.randn(32, 2, 4, 4), torch.randn(32, 1))


class Module(lightning.LightningModule):
    """Has two groups, halves their rates after each update, and notes what each update used."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 2, 3), nn.Linear(8, 1)
        self.rates, self.batches = [], []

    def training_step(self, batch, batch_idx):
        output = self.head(self.conv(batch[0]).flatten(1))
        self.batches.append((len(output), output.dtype, torch.get_num_threads()))
        loss = nn.functional.mse_loss(output.float(), batch[1])
        self.log("loss", loss)
        return {"loss": loss, "output": output}

    def on_before_optimizer_step(self, optimizer):
        self.rates += [group["lr"] for group in optimizer.param_groups]

    def configure_optimizers(self):
        groups = [{"params": self.conv.parameters()}, {"params": self.head.parameters(), "lr": 0.1}]
        optimizer = torch.optim.Adam(groups, lr=0.01)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda update: 0.5**update)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def module_rates(factors, first=0):
    rates = [f * 0.5**n * lr for n, f in enumerate(factors, first) for lr in (0.01, 0.1)]
    return pytest.approx(rates)


def fit(module, settings, epochs=1, checkpoint=None, **options):
    trainer = lightning.Trainer(
        **autotune.lightning_kwargs(settings), **QUIET, **options, max_epochs=epochs
    )
    loader = DataLoader(images(), **autotune.loader_kwargs(settings))
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return trainer


def test_lightning_trains_with_the_tuned_settings(fused_updates):
    settings = tuned(
        **{"batch_size": 4, "accumulate": 2, "lr": 0.03, "lr_scale": 3, "warmup_steps": 3},
        **{"autocast": "bf16", "num_threads": 2, "channels_last": True, "fused_optimizer": True},
        cudnn_benchmark=True,
    )
    module = Module()
    trainer = fit(module, settings)
    assert module.batches == [(4, torch.bfloat16, 2)] * 8
    assert module.rates == module_rates([1, 2, 3, 3])
    assert module.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert {fused_updates(p) for p in module.parameters()} == {3}  # the first makes the state
    assert not any(group["fused"] for group in trainer.optimizers[0].param_groups)
    assert torch.backends.cudnn.benchmark
    assert trainer.callbacks[0].problem == ""


def test_a_resumed_fit_neither_scales_twice_nor_warms_up_again(fused_updates):
    settings = tuned(batch_size=16, lr_scale=3, warmup_steps=3, fused_optimizer=True)
    fit(Module(), settings).save_checkpoint("half.ckpt")
    module = Module()
    fit(module, settings, epochs=2, checkpoint="half.ckpt")
    assert module.rates == module_rates([3, 3], first=2)
    assert fused_updates(module.conv.weight) == 2


def test_a_checkpoint_from_before_tuning_gets_the_scaled_rates():
    fit(Module(), tuned(batch_size=16)).save_checkpoint("half.ckpt")
    module = Module()
    fit(module, tuned(batch_size=16, lr_scale=3), epochs=2, checkpoint="half.ckpt")
    assert module.rates == module_rates([3, 3], first=2)


@pytest.mark.parametrize("keeps_its_optimizer", [False, True])
def test_a_second_fit_does_not_scale_twice(keeps_its_optimizer):
    settings, module = tuned(batch_size=16, lr=0.03, lr_scale=3, warmup_steps=3), Module()
    if keeps_its_optimizer:
        made = module.configure_optimizers()
        module.configure_optimizers = lambda: made
    fit(module, settings)
    module.rates.clear()
    fit(module, settings)
    assert module.rates == (
        module_rates([3, 3], 2) if keeps_its_optimizer else module_rates([1, 2])
    )


def test_each_of_several_optimizers_is_scaled_and_warmed_up():
    class Pair(Module):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers()):
                optimizer.step()
                scheduler.step()

        def configure_optimizers(self):
            first = torch.optim.SGD(self.conv.parameters(), lr=0.01)
            second = torch.optim.Adam(self.head.parameters(), lr=0.1)
            halving = lr_scheduler.LambdaLR(second, lambda update: 0.5**update)
            return [first, second], [lr_scheduler.StepLR(first, 1, 0.5), halving]

    module = Pair()
    module.automatic_optimization = False
    fit(module, tuned(batch_size=8, lr_scale=3, warmup_steps=3))
    assert module.rates == module_rates([1, 2, 3, 3])


def test_a_failed_step_leaves_no_warm_up_in_the_rates():
    module = Module()
    module.head = nn.Linear(3, 1)
    with pytest.raises(RuntimeError, match="shapes"):
        fit(module, tuned(warmup_steps=4))
    assert [group["lr"] for group in module.trainer.optimizers[0].param_groups] == [0.01, 0.1]


def fitted(settings, **options):
    torch.manual_seed(0)
    module = Module()
    return module, fit(module, settings, **options)


@pytest.mark.parametrize("autocast", ["none", "bf16", pytest.param("fp16", marks=pytest.mark.cuda)])
def test_lightning_clips_the_gradients_of_a_fused_update(autocast, fused_updates):
    settings = tuned(
        batch_size=4, autocast=autocast, device="cuda" if autocast == "fp16" else "cpu"
    )
    plain, _ = fitted(settings, gradient_clip_val=0.1)
    module, trainer = fitted(settings.replace(fused_optimizer=True), gradient_clip_val=0.1)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)
    assert fused_updates(module.conv.weight) >= (3 if autocast == "fp16" else 7)
    assert trainer.callbacks[0].problem == ""


def test_lightning_refuses_a_kernel_that_gives_another_update(monkeypatch):
    fused_updates = fused_kernels.watch(monkeypatch, fused_kernels.too_fast)
    plain, _ = fitted(tuned(batch_size=8))
    with pytest.warns(AutotuneWarning, match="fused optimizer is off"):
        module, trainer = fitted(tuned(batch_size=8, fused_optimizer=True))
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert fused_updates(module.conv.weight) == 0
    assert "not that of your optimizer" in trainer.callbacks[0].problem


@pytest.mark.parametrize("lr", [0.01, 0.5])
def test_lightning_warns_of_a_module_that_will_miss_the_tuned_rate(lr):
    with pytest.warns(AutotuneWarning, match=f"Give the module {lr / 2}"):
        fit(Module(), tuned(lr=lr, lr_scale=2))


def test_lightning_warns_of_a_loader_that_ignores_the_settings():
    trainer = lightning.Trainer(callbacks=AutotuneCallback({"batch_size": 8}), max_steps=1, **QUIET)
    with pytest.warns(AutotuneWarning, match="batch_size: 8.*loader_kwargs"):
        trainer.fit(Module(), DataLoader(images(), batch_size=4))


def test_lightning_keeps_the_users_callbacks():
    own = lightning.Callback()
    ours, theirs = autotune.lightning_kwargs(Settings(), [own])["callbacks"]
    assert isinstance(ours, AutotuneCallback)
    assert theirs is own


@pytest.mark.parametrize("local", [1, 2, 4])
def test_lightning_runs_ddp_as_torchrun_launched_it(monkeypatch, local):
    launched = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": local, "RANK": 0, "LOCAL_RANK": 0}
    for name, value in {**launched, "TORCHELASTIC_RUN_ID": "test"}.items():
        monkeypatch.setenv(name, str(value))
    trainer = lightning.Trainer(**autotune.lightning_kwargs(Settings()), **QUIET)
    assert isinstance(trainer.strategy, lightning.pytorch.strategies.DDPStrategy)
    assert (trainer.num_devices, trainer.num_nodes) == (local, 4 // local)


def test_lightning_cli_trains_from_an_export_and_keeps_the_users_callbacks(tmp_path):
    tuned(batch_size=4, accumulate=2, lr=0.03, lr_scale=3, warmup_steps=3, autocast="bf16")
    text, notes = export(tmp_path / "tuned.yaml", "lightning")
    (tmp_path / "export.yaml").write_text(text)
    own = {**QUIET, "max_epochs": 1, "callbacks": [{"class_path": "LambdaCallback"}]}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"trainer": own}))

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(images(), **autotune.loader_kwargs(autotune.load("tuned.yaml")))

    args = ["fit", "--config", "own.yaml", "--config", "export.yaml"]
    cli = LightningCLI(Module, Data, args=args)
    assert cli.model.rates == module_rates([1, 2, 3, 3])
    assert cli.model.batches[0][:2] == (4, torch.bfloat16)
    assert "LambdaCallback" in [type(callback).__name__ for callback in cli.trainer.callbacks]
    assert "batch_size: 4" in notes[0]
    assert "loader_kwargs" in notes[0]
    alone = LightningCLI(Module, Data, args=["--config", "export.yaml"], run=False)
    assert alone.trainer.callbacks[0].settings == autotune.load("tuned.yaml")
    saved = ["fit", "--config", "config.yaml"]
    again = LightningCLI(Module, Data, args=saved, save_config_callback=None)
    assert again.model.rates == cli.model.rates


def bert():
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )
    return transformers.BertForSequenceClassification(config)


def sentences():
    rows = [{"input_ids": [1 + n % 15] * (2 + n % 3), "label": n % 2} for n in range(32)]
    return datasets.Dataset.from_list(rows)


def collator():
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    return transformers.DataCollatorWithPadding(transformers.BertTokenizer(vocab=vocabulary))


def hf_trainer(settings, model, own=None, **parts):
    arguments = transformers.TrainingArguments(
        **autotune.transformers_kwargs(settings, with_callback=True),
        **{"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, **(own or {})},
    )
    parts = {"train_dataset": sentences(), "data_collator": collator(), **parts}
    callbacks = [autotune.transformers_callback(settings)]
    return transformers.Trainer(model, arguments, callbacks=callbacks, **parts)


def test_transformers_trains_with_the_tuned_settings():
    settings = tuned(
        **{"batch_size": 4, "accumulate": 2, "lr": 0.02, "lr_scale": 2, "warmup_steps": 2},
        **{"autocast": "bf16", "num_threads": 2, "cudnn_benchmark": True},
    )
    model, batches, rates = bert(), [], []
    model.classifier.register_forward_hook(
        lambda _, __, output: batches.append((len(output), output.dtype, torch.get_num_threads()))
    )

    class Rates(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            rates.append([group["lr"] for group in optimizer.param_groups])

    trainer = hf_trainer(settings, model)
    trainer.add_callback(Rates)
    trainer.train()
    assert batches == [(4, torch.bfloat16, 2)] * 8
    assert rates == [[rate] * 2 for rate in (0, 0.01, 0.02, 0.01)]
    assert not trainer.optimizer.param_groups[0]["fused"]
    assert torch.backends.cudnn.benchmark


def test_transformers_callback_reaches_the_workers_the_layout_and_an_own_optimizer(
    monkeypatch, fused_updates
):
    class Net(Module):
        def forward(self, x, restored):
            assert restored.all()
            return {"loss": self.head(self.conv(x).flatten(1)).mean()}

    def collate(rows):
        return {"x": torch.stack([x for x, _ in rows]), "restored": torch.tensor(bool(restored))}

    restored, model = [], Net()
    monkeypatch.setattr("autotune.machine.affinity.restore", restored.append)
    settings = tuned(num_workers=1, reset_affinity=True, channels_last=True, fused_optimizer=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=settings.lr)
    own = {"dataloader_multiprocessing_context": "fork"}
    parts = {"train_dataset": images(), "data_collator": collate, "optimizers": (optimizer, None)}
    assert hf_trainer(settings, model, own, **parts).train().global_step == 1
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert fused_updates(model.conv.weight) == 1


def test_transformers_refuses_a_wrong_kernel_although_the_first_rate_is_zero(monkeypatch):
    fused_updates = fused_kernels.watch(monkeypatch, fused_kernels.too_fast)
    model = bert()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = tuned(batch_size=8, warmup_steps=2, fused_optimizer=True)
    with pytest.warns(AutotuneWarning, match="not that of your optimizer"):
        hf_trainer(settings, model, optimizers=(optimizer, None)).train()
    assert fused_updates(model.classifier.weight) == 0


def test_transformers_warns_of_a_schedule_that_ignores_the_warm_up():
    with pytest.warns(AutotuneWarning, match="constant_with_warmup"):
        hf_trainer(tuned(warmup_steps=2), bert(), {"lr_scheduler_type": "constant"}).train()


def test_transformers_kwargs_leave_the_users_own_choices_alone():
    kwargs = autotune.transformers_kwargs(Settings(tf32=False, prefetch_factor=4), True)
    unset = {"warmup_steps", "tf32", "torch_compile_mode", "dataloader_prefetch_factor"}
    assert not unset & kwargs.keys()


def test_hf_argument_parser_loads_an_export(tmp_path):
    tuned(
        **{"batch_size": 4, "lr": 1e-5, "num_workers": 2, "prefetch_factor": 3, "num_threads": 2},
        **{"compile": "max-autotune", "fused_optimizer": True, "persistent_workers": True},
    )
    text, notes = export(tmp_path / "tuned.yaml", "transformers")
    (tmp_path / "export.yaml").write_text(text)
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (loaded,) = parser.parse_yaml_file("export.yaml")
    assert (loaded.learning_rate, loaded.per_device_train_batch_size) == (1e-5, 4)
    assert (loaded.dataloader_num_workers, loaded.dataloader_prefetch_factor) == (2, 3)
    assert loaded.dataloader_persistent_workers
    assert loaded.optim == "adamw_torch_fused"
    assert loaded.torch_compile_mode == "max-autotune-no-cudagraphs"
    (note,) = notes
    assert "num_threads: 2" in note
    assert "transformers_callback" in note


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_an_export_names_what_it_cannot_carry(tmp_path, trainer):
    tuned(device="cuda:1", cache="device", cuda_graph=True, compile="traced", batch_scale=4)
    text, notes = export(tmp_path / "tuned.yaml", trainer)
    comments = " ".join(line[2:] for line in text.splitlines() if line.startswith("# "))
    for named in ("cache: device", "cuda_graph: true", "compile: traced", "max_steps"):
        assert named in " ".join(notes)
        assert named in comments
    document = yaml.safe_load(text)
    if trainer == "lightning":
        assert (document["trainer"]["accelerator"], document["trainer"]["devices"]) == ("cuda", [1])
    else:
        assert "CUDA_VISIBLE_DEVICES=1" in comments
        assert not document["use_cpu"]
        assert not document["torch_compile"]


def test_an_export_keeps_the_number_of_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    Tuned(settings=Settings(device="cuda"), machine={"processes": 4}).save("tuned.yaml")
    text, notes = export(tmp_path / "tuned.yaml", "lightning")
    assert yaml.safe_load(text)["trainer"]["devices"] == 4
    assert "4 processes" in notes[-1]
    assert "4 processes" in export(tmp_path / "tuned.yaml", "transformers")[1][-1]


def test_an_export_can_keep_the_users_batch_size(tmp_path):
    same = Choice(settings=Settings(batch_size=8, num_threads=1))
    Tuned(settings=Settings(batch_scale=4), same_batch=same).save("tuned.yaml")
    text, (note,) = export(tmp_path / "tuned.yaml", "transformers", same_batch=True)
    assert yaml.safe_load(text)["per_device_train_batch_size"] == 8
    assert "same_batch=True" in note
    with pytest.raises(autotune.ConfigError, match="Did you mean `lightning`"):
        export(tmp_path / "tuned.yaml", "lighting")


@pytest.mark.parametrize(
    ("trainer", "settings", "message"),
    [
        ("lightning", {"cache": "memory", "compile": "default"}, "cache: memory, compile: default"),
        ("lightning", {"autocast": "fp16"}, "autocast: fp16.*loop: lightning"),
        ("transformers", {"cache": "memory", "compile": "traced"}, "memory, compile: traced"),
        ("transformers", {"autocast": "fp16"}, "autocast: fp16.*loop: transformers"),
        ("transformers", {"num_threads": 2}, "num_threads: 2.*transformers_callback"),
    ],
)
def test_kwargs_name_what_they_cannot_carry(trainer, settings, message):
    with pytest.warns(AutotuneWarning, match=message):
        getattr(autotune, f"{trainer}_kwargs")(Settings(**settings))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_settings_from_a_gpu_train_on_a_cpu():
    settings = tuned(device="cuda", cuda_graph=True, tf32=True, pin_memory=True)
    with pytest.warns(AutotuneWarning, match="no cuda device"):
        assert fit(Module(), settings).global_step == 1
    assert hf_trainer(settings, bert()).train().global_step == 1


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_both_trainers_run_on_a_gpu(precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # or Transformers would use all
    settings = tuned(device="cuda:0", batch_size=8, autocast=precision, tf32=True, pin_memory=True)
    module, model = Module(), bert()
    assert fit(module, settings.replace(channels_last=True)).global_step == 4
    assert module.batches[0][1] == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    assert hf_trainer(settings.replace(fused_optimizer=True), model).train().global_step == 4
    assert model.device.type == "cuda"
    assert torch.backends.cuda.matmul.allow_tf32


def test_accelerate_shards_a_loader_from_loader_kwargs():
    with pytest.warns(AutotuneWarning, match="cache: memory"):
        kwargs = autotune.loader_kwargs(tuned(batch_size=4, num_workers=1, cache="memory"))
    loader = DataLoader(range(32), **kwargs)
    shards = [prepare_data_loader(loader, num_processes=2, process_index=n) for n in range(2)]
    first, second = (torch.cat(list(shard)).tolist() for shard in shards)
    assert len(first) == len(second)
    assert sorted(first + second) == list(range(32))


@pytest.mark.filterwarnings("ignore:.*self.log")
@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_a_model_with_its_own_loss_needs_neither_step_nor_loss(kind):
    settings = tuned(lr=0.01)
    if kind == "lightning":
        model, loader = Module(), autotune.make_loader(images(), settings)
    else:
        model = bert()
        loader = autotune.make_loader(sentences(), settings, collate_fn=collator())
    optimizer = torch.optim.Adam(model.parameters(), lr=settings.lr)
    train_step = autotune.make_step(model, optimizer, settings)
    results = [train_step(batch) for batch in [next(iter(loader))] * 40]
    losses = [result["loss"] if kind == "lightning" else result for result in results]
    assert sum(losses[-5:]) < sum(losses[:5])


def test_the_core_imports_neither_trainer():
    tuned()
    script = """
import sys, autotune
from autotune.integrations.arguments import export
export("tuned.yaml", "lightning"), export("tuned.yaml", "transformers")
assert "torch" not in sys.modules
import torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
autotune.make_step(model, optimizer, autotune.Settings(), loss=torch.nn.MSELoss)
assert not {"lightning", "transformers", "accelerate"} & sys.modules.keys()
"""
    root = os.path.dirname(os.path.dirname(autotune.__file__))
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": root}
    )
