"""Trials inside a real Lightning Trainer, and a LightningModule's optimizer outside one."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from autotune.errors import ConfigError
from autotune.integrations.lightning import lightning_kwargs
from autotune.runtime.workers import loader_kwargs
from autotune.trial.faults import Rejected
from autotune.trial.loops import Count, Next, Observer, Repeated, Run, Stopped

_USE_TRAINER = "Set `loop: lightning`."


def configure(model: Any) -> tuple[Optimizer, list[tuple[Any, bool]]]:
    """The optimizer, and each scheduler with whether it follows every update."""
    try:
        made = model.configure_optimizers()
    except RuntimeError as error:
        if "not attached to a `Trainer`" not in str(error):
            raise
        raise ConfigError(
            f"model: configure_optimizers needs its Trainer. {_USE_TRAINER}"
        ) from None
    parts = list(made) if isinstance(made, list | tuple) else [made]
    parts = [item for part in parts for item in (part if isinstance(part, list) else [part])]
    for part in [part for part in parts if isinstance(part, Mapping) and "optimizer" in part]:
        parts.remove(part)
        parts += [part[key] for key in ("optimizer", "lr_scheduler") if key in part]
    found = [part for part in parts if isinstance(part, Optimizer)]
    if len(found) != 1 or not model.automatic_optimization:
        raise ConfigError(f"model: does not leave one optimizer to the loop. {_USE_TRAINER}")
    schedulers = [
        p if isinstance(p, Mapping) else {"scheduler": p} for p in parts if p is not found[0]
    ]
    return found[0], [(s["scheduler"], s.get("interval") == "step") for s in schedulers]


class _Watch(Callback):
    def __init__(self, run: Run, observer: Observer) -> None:
        self._count, self._observer, self.verdict = Count(run), observer, Next.STEP

    def on_train_batch_end(self, trainer: Trainer, module: Any, output: Any, *_: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and (trainer.is_last_batch or config.interval == "step"):
                loss = self._observer.held_out_loss(fresh=trainer.is_last_batch)
                trainer.callback_metrics[config.monitor] = (
                    loss if config.scheduler.mode == "min" else -loss
                )
        self._follow(self._observer.on_step(self._count.step(), output))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau:
                trainer.callback_metrics.setdefault(config.monitor, 0.0)
        self._follow(self._observer.on_epoch_end(self._count.epoch()))
        self.verdict = Next.STEP

    def _follow(self, verdict: Next) -> None:
        self.verdict = verdict
        if verdict == Next.STOP:
            raise Stopped


def _fit(run: Run, callback: Callback) -> Trainer:
    workload, settings = run.workload, run.settings
    if not isinstance(run.model, LightningModule):
        raise ConfigError(
            "model: `loop: lightning` needs a LightningModule of `lightning.pytorch`."
        )
    loader = run.data
    if not isinstance(loader, Repeated):
        options = loader_kwargs(settings, workload.options(settings.batch_size)["worker_init_fn"])
        del options["batch_size"]
        loader = workload.plain_loader(settings, run.data, **options)
    arguments = lightning_kwargs(settings, [callback])
    trainer = Trainer(
        **arguments,
        max_epochs=run.epochs,
        max_steps=run.updates,
        gradient_clip_val=workload.config.clip_norm,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        default_root_dir=workload.scratch,
    )
    data = {"train_dataloaders": loader}
    if module := copy.copy(workload.loading.module):  # for its hooks on batches
        module.train_dataloader = lambda: loader
        module.setup, module.prepare_data = lambda stage: None, lambda: None
        data = {"datamodule": module}
    with suppress(Stopped):
        trainer.fit(run.model, **data)
    if problem := arguments["callbacks"][0].problem:
        raise Rejected(problem)
    return trainer


def in_trainer(run: Run, observer: Observer) -> None:
    watch, own = _Watch(run, observer), run.model.on_train_batch_start
    # A module ends an epoch early by returning -1 from this hook.
    hook = {"on_train_batch_start": lambda *a: -1 if watch.verdict == Next.EPOCH else own(*a)}  # type: ignore[operator]
    vars(run.model).update(hook)
    _fit(run, watch)


def first_optimizer(run: Run) -> Optimizer | None:
    class Early(Callback):
        def on_train_start(self, trainer: Trainer, module: Any) -> None:
            raise Stopped

    return next(iter(_fit(run, Early()).optimizers), None)
