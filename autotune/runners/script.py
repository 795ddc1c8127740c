"""Runs a search beside a script, whose own steps answer its probes.

The search has a thread of its own only so that it can be written as a plain function. It and the
script take turns, and never run at the same time.
"""

import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any, TypeVar

from autotune.probes.questions import Probe
from autotune.probes.script.answers import Answers
from autotune.records import Failure

T = TypeVar("T")


class ScriptEnded(BaseException):
    """Raised in the search, from `run`."""


class ScriptRunner:
    start_s, starts = 0.0, 0

    def __init__(self, answers: Answers, side_effects: Callable[[], list[str]] = list) -> None:
        self.answers, self.supports, self.side_effects = answers, answers.supports, side_effects
        self._questions: SimpleQueue[Probe[Any] | None] = SimpleQueue()
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._answering: Generator[None, None, Any] | None = None
        self.finished = False
        self.error: Exception | None = None

    def clock(self) -> float:
        return self.answers.spent_s

    def run(self, probe: Probe[T], timeout_s: float) -> T | Failure:
        """A step of the real job is never cut off, so there is no timeout."""
        self._questions.put(probe)
        reply: T | ScriptEnded = self._replies.get()
        if isinstance(reply, ScriptEnded):
            raise reply
        return reply

    def restart(self) -> None:
        pass

    def other_work(self, gpu_uuid: str | None) -> list[str]:
        return []

    def start(self, search: Callable[[], None]) -> None:
        def work() -> None:
            try:
                search()
            except ScriptEnded:
                pass
            except Exception as error:
                self.error = error
            finally:
                self._questions.put(None)

        threading.Thread(target=work, name="autotune", daemon=True).start()

    def tick(self) -> None:
        """In the script's thread, after each step. It returns when the search needs another."""
        while not self.finished:
            if self._answering is None:
                if (probe := self._questions.get()) is None:
                    self.finished = True
                    return
                self._answering = self.answers.answer(probe)
            try:
                next(self._answering)
                return
            except StopIteration as answered:
                self._answering = None
                self._replies.put(answered.value or Failure("rejected", "it was interrupted"))

    def end(self) -> None:
        """Lets the search unwind, since no more steps will come."""
        while not self.finished:
            if self._answering is not None:
                self._answering.close()
            elif self._questions.get() is None:
                self.finished = True
                return
            self._answering = None
            self._replies.put(ScriptEnded())
