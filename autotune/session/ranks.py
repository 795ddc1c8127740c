"""Under torchrun, rank 0 searches, and the others take up its changes at the same step."""

import json
from datetime import timedelta
from typing import Any

from torch import distributed as dist

from autotune import _torch

_PATIENCE = timedelta(minutes=5)  # for rank 0 to reach the step, if the ranks do not exchange any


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
        except RuntimeError:  # rank 0 has gone
            changes, self.following = None, False
        return changes
