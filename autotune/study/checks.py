"""The checks that settings must pass before they can win. The learning check has its own file."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from autotune.records import Failure, Trial, Verdict
from autotune.settings import NUMERICS, Settings
from autotune.study.inspection import worker_timeout_s
from autotune.study.trials import Trials
from autotune.trial import probes

Answer = Verdict | Failure
_SHAPE = ("batch_size", "accumulate")


class Checks:
    """A check takes the baseline and a candidate. It runs once for the settings it depends on."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._space, self._bench = trials, trials.space, trials.bench
        self._answers: dict[Hashable, Answer] = {}

    def _ask(self, probe: probes.Probe[Verdict]) -> Answer:
        trials, baseline = self._trials, self._space.baseline
        seconds = 6 * (trials.cost_s(baseline) + trials.cost_s(probe.settings))
        return self._bench.runner.run(probe, trials.timeout_s(probe.settings, seconds))

    def _stream(self, baseline: Settings, settings: Settings) -> Answer:
        """Two workers were tried at the start, but a stream may divide badly among three."""
        facts = self._space.facts
        if not facts.setup.stream or settings.num_workers in (0, 1, 2, baseline.num_workers):
            return Verdict()
        timeout_s = (
            worker_timeout_s(self._bench, facts.setup, facts.data) + 3 * settings.num_workers
        )
        found = self._bench.runner.run(probes.InspectWorkers(settings, 1.0, False), timeout_s)
        return found if isinstance(found, Failure) else Verdict(found.problem)

    def _hardest_batches(self, baseline: Settings, settings: Settings) -> Answer:
        facts = self._space.facts
        if settings.batch_size == baseline.batch_size:
            return Verdict()
        answer = self._ask(probes.Rehearse(settings, facts.data.largest_row))
        if isinstance(answer, Failure):
            return replace(answer, reason=f"its last or largest batch fails: {answer.reason}")
        return Verdict(answer.problem or self._space.crowding(settings, answer.usage))

    def _same_update(self, baseline: Settings, settings: Settings) -> Answer:
        traded = settings.batch_scale == 1 and settings.accumulate != baseline.accumulate
        return self._ask(probes.CompareUpdate(settings, baseline)) if traded else Verdict()

    def _numerics(self, baseline: Settings, settings: Settings) -> Answer:
        if not needs_numerics(baseline, settings):
            return Verdict()
        alike = {
            name: getattr(baseline, name) for name in (*_SHAPE, "lr", "lr_scale", "batch_scale")
        }
        return self._ask(probes.Compare(settings.replace(**alike), baseline))

    def problem(self, settings: Settings) -> Failure | None:
        checks: dict[Callable[[Settings, Settings], Answer], tuple[str, ...]] = {
            self._stream: ("num_workers",),
            self._hardest_batches: ("batch_size", "device", "autocast"),
            self._same_update: _SHAPE,
            self._numerics: NUMERICS,
        }
        for check, names in checks.items():
            key = (check.__name__, *settings.only(names))
            if key not in self._answers:
                self._answers[key] = check(self._space.baseline, settings)
            answer = self._answers[key]
            if isinstance(answer, Failure):
                return answer
            if not answer.passed:
                return Failure("rejected", answer.problem)
        return None

    def checked(self, trial: Trial) -> Trial:
        """The trial, with another status if it fails a check."""
        if trial.status == "ok" and (failure := self.problem(trial.settings)):
            return replace(trial, status=failure.kind, reason=failure.reason)
        return trial


def needs_numerics(baseline: Settings, settings: Settings) -> bool:
    return settings.only(NUMERICS) != baseline.only(NUMERICS)
