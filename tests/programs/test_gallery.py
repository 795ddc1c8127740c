"""Runs a few steps of each program in `benchmarks/programs`, with a model setting pinned."""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest

with patch.object(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path]):
    gallery = import_module("gallery")

pytestmark = [pytest.mark.thorough, pytest.mark.slow]

STEPS = 20
DIFFERENTIATE_TWICE = {"deepxde_pinn"}
ON_A_GPU = {
    "ddp_cnn": pytest.mark.real_gpu("collectives"),
    **dict.fromkeys(("pyg_gcn", "skorch_mlp"), pytest.mark.real_gpu("CUDA version to report")),
}
LIBRARIES = {
    "accelerate_bert": ["accelerate", "transformers"],
    "dcgan": [],
    "ddp_cnn": [],
    "deepxde_pinn": ["deepxde"],
    "diffusers_ddpm": ["diffusers"],
    "lightning_autoencoder": ["lightning"],
    "peft_lora": ["peft"],
    "pyg_gcn": ["torch_geometric"],
    "sb3_ppo": ["stable_baselines3"],
    "skorch_mlp": ["skorch"],
    "timm_convnext": ["timm"],
    "torchvision_resnet": ["torchvision"],
    "transformers_trainer": ["accelerate", "transformers"],
}


def assert_reached_with_same_losses(name, folder, pin, tolerance):
    plain = gallery.run(name, folder, steps=STEPS)
    assert plain.finished, plain.stderr
    tuned = gallery.run(name, folder, [*gallery.AUTOTUNE_RUN, "--set", pin], STEPS)
    assert tuned.finished, tuned.stderr
    assert tuned.losses == pytest.approx(plain.losses, rel=tolerance)
    if name not in DIFFERENTIATE_TWICE:
        assert tuned.reach and tuned.reach.percent > 0, tuned.stderr
        assert pin.partition("=")[0] in tuned.reach.settings


@pytest.mark.parametrize("name", gallery.NAMES)
def test_channels_last_reaches_the_model_and_keeps_the_losses(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_reached_with_same_losses(name, tmp_path, "channels_last=true", gallery.FLOAT32_TOLERANCE)


@pytest.mark.parametrize("name", gallery.NAMES)
def test_the_experts_edits_keep_the_losses(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.syspath_prepend(gallery.EXPERT.parent)
    plain = gallery.run(name, tmp_path, steps=STEPS)
    assert plain.weights, plain.stderr
    longest = max(import_module(f"edits.{name}").CANDIDATES, key=len)
    edited = gallery.run(name, tmp_path, [str(gallery.EXPERT), longest], STEPS)
    assert edited.finished, edited.stderr
    assert edited.losses == pytest.approx(plain.losses, rel=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=ON_A_GPU.get(name, ())) for name in gallery.NAMES]
)
def test_bf16_reaches_the_model_on_a_gpu_and_keeps_the_losses(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # or the Trainer would use DataParallel
    for library in LIBRARIES[name]:
        pytest.importorskip(library)
    assert_reached_with_same_losses(name, tmp_path, "autocast=bf16", gallery.AUTOCAST_TOLERANCE)
