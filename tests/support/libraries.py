"""Imports a library for a test, or skips the test where that library cannot run."""

import functools
import importlib

import pytest


@functools.cache  # after a failed import, a second one finds half of the library and may succeed
def _why_unusable(package):
    try:
        pytest.importorskip(package)
    except AttributeError as error:  # as when it uses TorchScript, which torch 2.16 lacks
        if not getattr(error.obj, "__name__", "").startswith("torch."):
            raise
        return f"{package} does not work with this torch: {error}"
    return ""


def require(name):
    if reason := _why_unusable(name.partition(".")[0]):
        pytest.skip(reason)
    return importlib.import_module(name)
