"""The Optuna study: the record of a search, on disk if asked, and the source of proposals."""

import hashlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState
from pydantic import TypeAdapter

from autotune.config import Config, Reference
from autotune.errors import ConfigError
from autotune.machine import resources
from autotune.records import Facts, Setup, Trial
from autotune.settings import spell

VERSION = 1
_NAME = "autotune"
_TRIAL, _FACTS = TypeAdapter(Trial), TypeAdapter(Facts)


@contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)


def _plain(value: Any) -> Any:
    """A config without its live objects, which `Setup.identity` stands for."""
    if isinstance(value, Reference):
        return isinstance(value.factory, str) and value.factory, _plain(value.args)
    if hasattr(value, "model_fields_set"):
        return {name: _plain(item) for name, item in value if name != "budget"}
    if isinstance(value, dict):
        return sorted((str(key), _plain(item)) for key, item in value.items())
    return value if isinstance(value, str | int | float | list | tuple | None) else type(value)


def _digest(config: Config) -> str:
    return hashlib.sha256(repr(_plain(config)).encode()).hexdigest()[:12]


def fingerprint(config: Config, setup: Setup) -> dict[str, object]:
    """What a tuned file keeps of the workload."""
    implied = setup.implied
    read = ", ".join(
        f"{name}: {spell(implied[name])}" for name in ("batch_size", "lr") if name in implied
    )
    return {**setup.identity, "config": f"{_digest(config)} {read}".strip()}


def _stamp(config: Config, setup: Setup) -> dict[str, Any]:
    return {
        "version of autotune": VERSION,
        "config": _digest(config),
        "code": setup.sources,
        "model or dataset": setup.identity,
        "machine": resources.identity(),
    }


def _storage(path: Path | None) -> JournalStorage | None:
    if path is None:
        return None
    Path(f"{path}.lock").unlink(missing_ok=True)  # left by a killed search, it would block for 30 s
    return JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path))))


class Journal:
    def __init__(self, study: optuna.Study) -> None:
        self.study = study

    @classmethod
    def begin(cls, path: Path | None, config: Config, facts: Facts) -> "Journal":
        if path:
            path.unlink(missing_ok=True)
        with _quietly():
            study = optuna.create_study(
                storage=_storage(path), study_name=_NAME, direction="maximize"
            )
        saved = {
            "stamp": _stamp(config, facts.setup),
            "facts": _FACTS.dump_python(facts, mode="json"),
        }
        study.set_user_attr("search", saved)
        return cls(study)

    @classmethod
    def resume(cls, path: Path, config: Config, setup: Setup) -> "tuple[Journal, Facts] | None":
        """None if no search was saved there."""
        if not path.exists():
            return None
        with path.open("rb+") as file:  # half a line would corrupt the next one
            file.truncate(file.read().rfind(b"\n") + 1)
        advice = "Run without --resume to start again."
        try:
            with _quietly():
                storage = _storage(path)
                if not storage or not storage.get_all_studies():
                    return None
                study = optuna.load_study(study_name=_NAME, storage=storage)
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{path}: is damaged, or is not a saved search. {advice}") from None
        if not (saved := study.user_attrs.get("search")):
            return None
        changed = [
            name for name, now in _stamp(config, setup).items() if saved["stamp"].get(name) != now
        ]
        if changed:
            raise ConfigError(
                f"{path}: cannot be resumed: the {' and the '.join(changed)} changed. {advice}"
            )
        return cls(study), _FACTS.validate_python(saved["facts"])

    def trials(self) -> list[Trial]:
        return [_TRIAL.validate_python(trial.user_attrs["trial"]) for trial in self.study.trials]

    def add(self, trial: Trial, score: float | None, choices: dict[str, list[Any]]) -> None:
        """A failure is told as pruned, because the sampler learns nothing from FAIL."""
        params = {name: getattr(trial.settings, name) for name in choices}
        params = {name: value for name, value in params.items() if value in choices[name]}
        self.study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if trial.status == "ok" else TrialState.PRUNED,
                value=score if trial.status == "ok" else None,
                params=params,
                distributions=_distributions({name: choices[name] for name in params}),
                user_attrs={"trial": _TRIAL.dump_python(trial, mode="json")},
            )
        )

    def proposals(self, choices: dict[str, list[Any]], batch_size: int) -> Iterator[dict[str, Any]]:
        """From TPE. It asks a copy of the study, so that a repeated proposal leaves no trial."""
        trials = [
            t for t in self.study.trials if t.params.get("batch_size", batch_size) == batch_size
        ]
        with _quietly():
            sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=len(trials))
            scratch = optuna.create_study(sampler=sampler, direction="maximize")
        scratch.add_trials(trials)
        while True:
            with _quietly():
                asked = scratch.ask(_distributions(choices))
                scratch.tell(asked, state=TrialState.PRUNED)
            yield asked.params

    def detached(self) -> optuna.Study:
        """A copy that needs no file."""
        with _quietly():
            study = optuna.create_study(study_name=_NAME, direction="maximize")
        study.add_trials(self.study.trials)
        return study


def _distributions(choices: dict[str, list[Any]]) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(values) for name, values in choices.items()}
