"""Among several processes, rank 0 searches, and the others take up its changes at the same step."""

import json
import os
from datetime import timedelta
from typing import Any

from torch import distributed as dist

from autotune import _torch
from autotune.runtime.guest import reraise_signal

_PATIENCE = timedelta(minutes=5)  # for rank 0 to reach the step, if the ranks do not exchange any


def is_first_rank() -> bool:
    """Before the ranks have joined, Lightning tells them apart by LOCAL_RANK and NODE_RANK."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    others = ("LOCAL_RANK", "NODE_RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else ()
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", *others))


class Ranks:
    def __init__(self) -> None:
        self._store = dist.PrefixStore("autotune", _torch.default_store())
        self._step, self.following = 0, True

    @classmethod
    def joined(cls) -> "Ranks | None":
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return cls() if several else None

    def tell(self, changes: dict[str, Any], more: bool) -> None:
        self._step += 1
        self.following = more
        self._store.set(str(self._step), json.dumps([changes, more]))

    def hear(self) -> dict[str, Any] | None:
        self._step += 1
        try:
            self._store.wait([str(self._step)], _PATIENCE)
            changes, self.following = json.loads(self._store.get(str(self._step)))
        except RuntimeError as error:  # rank 0 has gone
            reraise_signal(error)
            changes, self.following = None, False
        return changes
