"""Takes a profile in stages, so that no slow observer disturbs a timing.

1. A few steps are traced: `tracer` counts their calls and finds their loops.
2. On a GPU, a few more wait for the device after each part: see `device`.
3. The rest are timed: `sampler` takes their stacks, and `timeline` gives each its phase.

Throughout, `calls` follows the modules, `inputs` reads what they are given, and `memory` and
`holders` watch what grows.
"""

import math
import threading
from time import perf_counter

import torch

from autotune.machine.usage import Meter
from autotune.patches import Patches
from autotune.profiler.calls import ModuleCalls
from autotune.profiler.device import Device
from autotune.profiler.holders import Holders
from autotune.profiler.inputs import Inputs
from autotune.profiler.memory import MemoryLog
from autotune.profiler.sampler import Sampler
from autotune.profiler.timeline import Timeline
from autotune.profiler.tracer import Tracer
from autotune.profiles import Profile, Samples, Trace

_TRACED_STEPS = 3
_TRACED_SHARE = 0.2  # of the profile's time, after which no further step is traced
_DRAINED_SHARE = 0.15
_MEASUREMENTS = 12  # of the variables, over the whole profile
_FEWEST_MOMENTS = 5


class Profiler:
    """Profiles the loop that calls `end_step` after each of its steps.

    Create it before the script compiles anything, if possible. Its patch of `nn.Module` would
    make `torch.compile` compile again.

    Args:
        seconds: For how long to watch, with all the stages.
        longest_s: After which it stops watching even if no step ends, as when training is over.

    Attributes:
        traced_s: What the traced steps took, which is several times their usual time.
    """

    def __init__(self, seconds: float, longest_s: float = math.inf) -> None:
        self._longest_s = longest_s
        self._seconds = seconds
        self._patches = Patches()
        self._device = Device(self._patches)
        self._inputs = Inputs()
        self._calls = ModuleCalls(self._patches, self._device, self._inputs)
        self._holders = Holders()
        self._trace = Trace()
        self._began = 0.0
        self._drained_until = 0.0
        self._next_measurement = 0.0
        self._timed_steps = 0
        self._sampler: Sampler | None = None
        self.traced_s = 0.0

    @property
    def traced_steps(self) -> int:
        return self._trace.steps

    @property
    def is_tracing(self) -> bool:
        """Whether the next step is traced, and so takes several times its usual time."""
        return self._sampler is None

    @property
    def is_done(self) -> bool:
        return self._timed_steps > 0 and perf_counter() - self._began > self._seconds

    def start(self, device: torch.device) -> None:
        """Begin, between two steps, in the thread that trains."""
        self._device.attach(device)
        self._memory = MemoryLog(device)
        self._meter = Meter(None, with_memory=False)
        self._calls.thread = threading.get_ident()
        self._began = perf_counter()
        self._tracer = Tracer(self._inputs.note_batch)

    def end_step(self) -> None:
        """Note that a step has ended, and go on to the next stage if it is time."""
        self._device.finish_update()
        self._calls.step += 1
        is_timed = self._sampler is not None and not self._device.is_draining
        if self._sampler is None:
            self._end_traced_step()
        elif self._device.is_draining:
            self._device.is_draining = perf_counter() < self._drained_until
        else:
            self._timed_steps += 1
        with torch.no_grad():
            self._inputs.end_step(may_wait=not (is_timed and self._device.is_gpu))
        if self._sampler is None:
            return
        self._memory.read(self._calls.step)
        if perf_counter() > self._next_measurement:
            self._holders.measure(self._trace.nodes)
            self._next_measurement = perf_counter() + self._seconds / _MEASUREMENTS

    def _end_traced_step(self) -> None:
        self._tracer.end_step()
        self.traced_s = perf_counter() - self._began
        if self._calls.step < _TRACED_STEPS and self.traced_s < _TRACED_SHARE * self._seconds:
            return
        self._trace = self._tracer.stop()
        self._device.is_draining = self._device.is_gpu
        self._drained_until = perf_counter() + _DRAINED_SHARE * self._seconds
        self._sampler = Sampler(self._calls, self._device, self._longest_s)

    def stop(self) -> Profile:
        """Stop watching, and return the profile. It has no samples if too little was timed."""
        self._calls.thread = None
        self._device.is_draining = False
        self._patches.undo()
        if self._sampler is None:
            if self._began:
                self._tracer.stop()
            return Profile(Samples((), 0.0), 0)
        self._sampler.stop()
        moments = self._sampler.moments
        if not self._timed_steps or len(moments) < _FEWEST_MOMENTS:
            return Profile(Samples((), 0.0), 0)
        calls = self._calls
        tracer = self._tracer
        names = calls.names()
        sites = list(calls.sites.values())
        timeline = Timeline(moments, sites, names, self._trace, calls.step, self._device.is_gpu)
        return Profile(
            samples=timeline.samples(),
            steps=self._timed_steps,
            trace=self._trace,
            tensors=self._inputs.summary(calls.modules, names, tracer.weights, tracer.used_whole),
            memory=self._memory.summary(),
            holders=tuple(self._holders.growing(tracer.codes, self._trace.executed)),
            device_share=timeline.device_share if self._device.is_gpu else None,
            usage=self._meter.read(),
        )
