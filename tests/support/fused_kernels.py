"""Watches PyTorch's fused optimizer kernels, or makes them wrong."""

import torch

from autotune.runtime import support

NAMES = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


def watch(monkeypatch, change=lambda options: options):
    """Return a function that counts the kernels' calls on a weight. `change` edits the options."""
    support.why_no_fusing()  # the self-test of the kernels would otherwise notice first
    updated = []

    def watched(kernel):
        def call(weights, *lists, **options):
            kernel(weights, *lists, **change(options))
            updated.extend(weights)

        return call

    for name in NAMES:
        monkeypatch.setattr(torch, name, watched(getattr(torch, name)))
    return lambda weight: sum(each is weight for each in updated)


def too_fast(options):
    return {**options, "lr": 1.1 * options["lr"]}
