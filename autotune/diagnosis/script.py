"""What a script's timeline shows, in words."""

from dataclasses import replace

from autotune.diagnosis.case import MOST_GAIN
from autotune.records import Bottleneck, Diagnosis, Split, Timeline

_WHERE = {
    "data": "waiting for data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
    "evaluation": "in evaluation",
    "rest": "outside the training step",
}
_ADVICE = {
    "evaluation": " Evaluate less often, or in larger batches.",
    "rest": " Do that less often than on every step, or in another thread.",
}
_STEP = ("forward", "backward", "update")
_LARGE = 0.1  # of the time


def with_timeline(timeline: Timeline, steps: Diagnosis | None, batch_size: int) -> Diagnosis:
    """`steps` is the diagnosis of the training steps alone, if the script ran long enough."""
    phases, each_s = timeline.phases, timeline.seconds / max(timeline.steps, 1)
    step = sum(phases.get(name, 0.0) for name in _STEP)
    split = Split(phases.get("data", 0.0) * each_s, 0.0, step * each_s, each_s, batch_size)
    if not phases:
        unseen = "The loop's time was not split: the script trains outside its main thread."
        found = steps or Diagnosis("compute", [], 1.0, split)
        return replace(found, findings=[*found.findings, unseen])
    small = steps is not None and steps.bottleneck == "overhead"
    kind: Bottleneck = "overhead" if small else "compute"
    shares: dict[Bottleneck, float] = {"data": phases["data"], kind: step}
    shares |= {"evaluation": phases["evaluation"], "rest": phases["rest"]}
    bottleneck = max(shares, key=lambda name: shares[name])
    findings = [
        f"{share:.0%} of the time goes to {line}, {_WHERE[phase]}."
        + (_ADVICE.get(phase, "") if share > _LARGE else "")
        for line, phase, share in timeline.lines
    ]
    if steps and phases["rest"] < max(step, phases["data"]):
        findings += steps.findings[1:]  # the first has the times, which the timeline has too
    gain = 1 / max(1 - shares[bottleneck], 1 / MOST_GAIN)
    if bottleneck == kind:
        gain = 1 / (1 - step + step / steps.most_gain) if steps and small else 1.0
    return Diagnosis(bottleneck, findings, gain, split, phases)
