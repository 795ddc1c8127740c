"""The settings that a search may choose from: the knobs, narrowed by the loop and the config."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from autotune.integrations.arguments import CARRIED
from autotune.records import Facts, Usage
from autotune.settings import WORKER_OPTIONS, Settings, describe, spell
from autotune.study import knobs
from autotune.study.bench import Bench
from autotune.study.knobs import KNOBS, RuledOut

_OWN_LOOP_LACKS = {"accumulate", "channels_last", "fused_optimizer", "cuda_graph", "compile"}
_CARRIED = {**CARRIED, "own": Settings.model_fields.keys() - _OWN_LOOP_LACKS - {"warmup_steps"}}
_CUDA_ONLY = {"cuda_graph": False, "pin_memory": False, "tf32": None, "cudnn_benchmark": None}
_TITLES = {
    "cache": "The cache is off",
    "num_workers": "No workers are added",
    "cuda_graph": "CUDA Graphs are off",
    "compile": "Tracing is off",
    "fused_optimizer": "The fused optimizer is off",
    "batch_size": "The batch size stays",
}
_LONGEST_WARMUP = 200
_HEADROOM = 0.9


class Space:
    def __init__(self, bench: Bench, facts: Facts) -> None:
        self.facts, self.baseline, self._config = facts, facts.baseline, bench.config
        self.limits = {name: list(values) for name, values in bench.config.search.items()}
        self.choices = {knob.name: self._choices(bench, knob) for knob in KNOBS}
        self._banned: set[tuple[str, Any]] = set()
        product, sizes = self.baseline.samples_per_update, self.limits.get("batch_size")
        self._accumulations = self.choices["accumulate"]
        same = [n for n in self._accumulations if product % n == 0]
        same = [n for n in same if sizes is None or product // n in sizes]
        # The config allows no batch with the baseline's samples per update.
        self.must_change = not same
        self.choices["accumulate"] = same or [self.baseline.accumulate]

    def _choices(self, bench: Bench, knob: knobs.Knob) -> list[Any]:
        name, own = knob.name, getattr(self.baseline, knob.name)
        found, wanted = knob.candidates(self.facts), self.limits.get(knob.name)
        if name not in _CARRIED.get(self.facts.loop, (name,)):
            found = RuledOut(f"`loop: {self.facts.loop}` cannot apply it")
        if not isinstance(found, RuledOut):
            return wanted or list(dict.fromkeys([own, *found]))
        allowed = list(dict.fromkeys([own, *found.rest]))
        refused = [value for value in wanted or () if value not in allowed]
        if wanted and refused == wanted:
            raise bench.config_error(
                f"search.{name}: cannot be {' or '.join(map(spell, wanted))}: {found.reason}. "
                "Remove the pin, or the cause."
            )
        if refused or (found.tell and not wanted):
            bench.note(f"{_TITLES.get(name, f'`{name}` is limited')}: {found.reason}.")
        if wanted:
            self.limits[name] = [value for value in wanted if value in allowed]
            return self.limits[name]
        return [own] if name in _CUDA_ONLY else allowed

    @property
    def job_samples(self) -> int | None:
        """The length of the real job, over all processes."""
        config, setup = self._config, self.facts.setup
        if config.max_updates:
            return config.max_updates * self.baseline.samples_per_update * setup.world_size
        return (
            config.epochs * setup.epoch_samples if config.epochs and setup.epoch_samples else None
        )

    def ban(self, name: str, value: Any) -> None:
        self._banned.add((name, value))

    def values(self, name: str) -> list[Any]:
        return [value for value in self.choices[name] if (name, value) not in self._banned]

    def homes(self) -> Iterator[Settings]:
        """The baseline with the config's pins. More than one where a list lacks its value."""
        moved = {
            name: values
            for name, values in self.choices.items()
            if getattr(self.baseline, name) not in values and name != "batch_size"
        }
        for values in itertools.product(*moved.values()):
            if settings := self.fit(self.baseline, **dict(zip(moved, values))):
                yield settings

    def fit(self, settings: Settings, **changes: Any) -> Settings | None:
        """With the changes, and what follows from them. None if that is not to be tried."""
        if any(item in self._banned for item in changes.items()):
            return None
        if "accumulate" in changes:
            changes["batch_size"] = max(1, settings.samples_per_update // changes["accumulate"])
        settings, baseline = settings.replace(**changes), self.baseline
        idle: dict[str, Any] = {}
        if not settings.num_workers:
            plain = Settings() if baseline.num_workers else baseline
            idle |= {name: getattr(plain, name) for name in WORKER_OPTIONS}
        if not settings.on_cuda and (baseline.on_cuda or self.facts.setup.accelerator):
            idle |= _CUDA_ONLY | ({"cache": "memory"} if settings.cache == "device" else {})
            if (
                settings.device == "cpu"
                and settings.autocast not in self.facts.setup.cpu_precisions
            ):
                idle["autocast"] = "none"
        if settings.cache == "device" and settings.on_cuda:
            idle["pin_memory"] = baseline.pin_memory
        free = {k: v for k, v in idle.items() if v in self.limits.get(k, (v,))}
        settings = settings.replace(**free)
        if (settings.cuda_graph and not settings.on_cuda) or self._overfills(settings):
            return None
        same_batch = settings.samples_per_update == baseline.samples_per_update
        return self.with_rate(settings, "none") if same_batch else settings

    def _overfills(self, settings: Settings) -> bool:
        """Whether the batches that workers hold could fill shared memory, or memory itself."""
        waiting = settings.num_workers * (settings.prefetch_factor or 2) + 2
        needed = waiting * settings.batch_size * self.facts.data.largest_bytes
        machine = self.facts.machine
        room = min(machine.shared_bytes or math.inf, machine.free_bytes) / machine.processes
        least = max(self.baseline.num_workers, min(self.choices["num_workers"]))
        more = settings.num_workers > least or settings.batch_size > self.baseline.batch_size
        more = more or settings.prefetch_factor != self.baseline.prefetch_factor
        return bool(settings.num_workers) and more and needed > 0.7 * room

    def crowding(self, settings: Settings, usage: Usage, unseen_bytes: int = 0) -> str:
        """Why the settings leave the real job too little room, and less than the baseline."""
        facts, before = self.facts, self.facts.timing.usage
        on_gpu = settings.cache == "device" and settings.on_cuda
        host_room = facts.machine.free_bytes / facts.machine.processes
        gpu = usage.gpu_reserved_bytes + unseen_bytes * on_gpu
        host = usage.memory_bytes + unseen_bytes * (not on_gpu)
        for name, used, was, room in (
            ("GPU memory", gpu, before.gpu_reserved_bytes, facts.setup.gpu_room_bytes),
            ("memory", host, before.memory_bytes, host_room),
        ):
            if used > max(_HEADROOM * room, 1.02 * was):
                return f"it takes {used / room:.0%} of the free {name}, which leaves no headroom"
        return ""

    def other_batches(self, settings: Settings) -> list[Settings]:
        """With more or fewer samples per update, smallest first, and the first rule's rate."""
        count = settings.accumulate
        count = count if count in self._accumulations else self._accumulations[0]
        sizes = self.choices["batch_size"]
        if "batch_size" not in self.limits:
            sizes = [size for size in sizes if size >= settings.batch_size] or [settings.batch_size]
        found = (self.fit(settings.replace(accumulate=count), batch_size=n) for n in sorted(sizes))
        changed = (s for s in found if s and s.samples_per_update != settings.samples_per_update)
        return [self.with_rate(s, self.rules[0]) for s in changed]

    @property
    def rules(self) -> list[str]:
        if self._config.lr_scaling != "auto" or "lr" in self.limits:
            return [self._config.lr_scaling]
        plain_sgd = str(self.facts.setup.identity.get("optimizer")).startswith("SGD")
        return ["linear", "sqrt"] if plain_sgd else ["sqrt", "linear"]

    def with_rate(self, settings: Settings, rule: str) -> Settings:
        """The rate and the warm-up that follow from the samples per update."""
        baseline, setup = self.baseline, self.facts.setup
        scale = settings.samples_per_update / baseline.samples_per_update
        factor = {"sqrt": math.sqrt(scale), "linear": scale}.get(rule, 1.0)
        warmup = math.ceil(baseline.warmup_steps / scale)
        if factor > 1 and "warmup_steps" in _CARRIED.get(self.facts.loop, ("warmup_steps",)):
            samples = self.job_samples or setup.epoch_samples or math.inf
            updates = samples / (settings.samples_per_update * setup.world_size)
            warmup = max(warmup, math.ceil(min(updates / 20, _LONGEST_WARMUP)))
        (lr,) = self.limits.get("lr", [baseline.lr * factor])
        (warmup,) = self.limits.get("warmup_steps", [warmup])
        return settings.replace(
            lr=lr, lr_scale=lr / baseline.lr, batch_scale=scale, warmup_steps=warmup
        )

    def label(self, settings: Settings, beside: Settings | None = None) -> str:
        changes = settings.changes_from(beside or self.baseline)
        return describe({name: value for name, value in changes.items() if name in self.choices})
