"""The study of one run: it starts, resumes and ends the search, and writes what that finds."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune import documents
from autotune.diagnosis import findings
from autotune.diagnosis.script import with_timeline
from autotune.errors import ConfigError
from autotune.machine import resources
from autotune.probes import questions
from autotune.probes.script.answers import Answers
from autotune.records import Diagnosis, Event
from autotune.runners.script import ScriptEnded, ScriptRunner
from autotune.session.options import Options
from autotune.tuner import inspection
from autotune.tuner.budget import Budget
from autotune.tuner.context import Context
from autotune.tuner.outcome import Outcome
from autotune.tuner.policy import FRUGAL
from autotune.tuner.search import Search
from autotune.tuner.space import RefusedPin
from autotune.tuner.stages.kernels import Training

Changes = dict[str, Any]
_DIAGNOSIS_S, _INSPECTION_WINDOW_S, _TIMELINE_S = 12.0, 0.3, 2.0


def _start_log(options: Options) -> Callable[[Event], None]:
    """Keep our records out of the script's own log, and return what shows the study's events."""
    logger = logging.getLogger("autotune")
    logger.propagate = False
    logger.setLevel(logger.level or logging.WARNING)
    if options.mode == "run" and logger.level != logging.INFO:
        # Importing rich draws from `random`. If we came first, the script's import would not.
        logger.handlers = [logging.NullHandler()]
        return lambda _: None
    from autotune.report.terminal import Progress

    shown = Progress(options.job.config.budget)
    logger.handlers = [shown]
    return shown


class Study:
    def __init__(
        self,
        options: Options,
        answers: Answers,
        publish: Callable[[Outcome], None],
    ) -> None:
        self._options, self._answers, self._publish = options, answers, publish
        self.runner = ScriptRunner(answers)
        budget = Budget(options.job.config.budget, self.runner.clock, 0.0)
        emit = _start_log(options)
        self.context = Context(options.job, self.runner, resources.inspect(), budget, emit, FRUGAL)
        self._search: Search | None = None
        self._steps: Diagnosis | None = None
        self._eager_best: Changes | None = None
        self.is_complete = False

    def start(self, journal: Path | None, resume: bool, eager_best: Changes | None) -> None:
        """`eager_best` is what an earlier run found, if it got as far as the kernels."""
        self._eager_best = eager_best if resume else None
        if self._options.mode == "diagnose":
            self.runner.start(self._diagnose)
        else:
            self.runner.start(lambda: self._tune(journal, resume))

    def _diagnose(self) -> None:
        context = self.context
        facts, _ = inspection.inspect(context, *inspection.describe(context), _INSPECTION_WINDOW_S)
        self._steps = findings.diagnose(facts, facts.baseline, facts.split)
        context.stage("Watching the loop")
        context.require(questions.Watch(facts.baseline, _DIAGNOSIS_S))

    @property
    def diagnosis(self) -> Diagnosis | None:
        if timeline := self._answers.timeline:
            return with_timeline(timeline, self._steps, self._answers.baseline.batch_size)
        return self._steps

    def _tune(self, journal: Path | None, resume: bool) -> None:
        if self._options.report:
            self.context.require(questions.Watch(self._answers.baseline, _TIMELINE_S))
        waits = self._options.mode == "run"
        if waits:
            self._answers.leader = lambda: self._search.best if self._search else None
            self._answers.earlier_step_s = self._baseline_step_s
        trained_s = self._answers.trained_s if waits else lambda: math.inf
        training = Training(trained_s, self._answers.model_share)
        while not self.is_complete:
            self._search = Search(self.context, training=training, publish=self._found)
            try:
                self._found(self._search.run(journal, resume, self._eager_best))
                self.is_complete = True
            except ScriptEnded:
                if not waits and (outcome := self._search.so_far()):
                    self._found(outcome)
                raise
            except RefusedPin as pin:
                self.unpin(pin.name, pin.reason)
            except ConfigError:
                if not resume:
                    raise
                resume = False  # what was saved is damaged, or is of other pins

    def _baseline_step_s(self) -> float:
        assert self._search
        return self._search.trials.space.facts.split.total_s

    def unpin(self, name: str, reason: str) -> None:
        job = self.context.job
        search = {other: values for other, values in job.config.search.items() if other != name}
        job = job.model_copy(update={"config": job.config.model_copy(update={"search": search})})
        self.context = replace(self.context, job=job)
        self.context.note(f"`{name}` is not as you pinned it: {reason}.")

    def _found(self, outcome: Outcome) -> None:
        if timeline := self._answers.timeline:
            size = self._answers.baseline.batch_size
            before = with_timeline(timeline, outcome.before, size)
            outcome = replace(outcome, before=replace(before, split=outcome.before.split))
        self._publish(outcome)

    @property
    def best(self) -> Changes:
        """So far."""
        best = self._search and self._search.best
        return self._answers.changes(best) if best else {}

    @property
    def eager_best(self) -> Changes | None:
        best = self._search and self._search.eager_best
        return self._answers.changes(best) if best else self._eager_best


def write_report(outcome: Outcome, path: Path, tuned: str) -> None:
    from autotune.report import html

    documents.write(path, html.page(outcome, tuned))
