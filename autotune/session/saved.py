"""A script's tuned file: the changes that it stands for, and whether it is of this job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune import tuned
from autotune.capabilities import SCRIPT
from autotune.errors import ConfigError
from autotune.settings import LOADING, Settings


@dataclass(frozen=True)
class Saved:
    file: tuned.Tuned

    @classmethod
    def read(cls, path: Path) -> "Saved":
        file = tuned.read(path)
        if file.workload and "script" not in file.workload:
            raise ConfigError(f"{path}: was tuned for a config. Name another file with --tuned.")
        return cls(file)

    @property
    def changes(self) -> dict[str, Any]:
        """A loader's settings replace the script's. Any other changes nothing at its default."""
        settings, plain = self.file.settings, Settings()
        return {
            name: value
            for name, value in settings
            if name in SCRIPT.settings & settings.model_fields_set
            and (name in LOADING or value != getattr(plain, name))
        }

    def adding(self, path: Path, **changes: Any) -> "Saved":
        """Write the file with more settings, and return it."""
        settings = self.file.settings.model_copy(update=changes)
        self.file.model_copy(update={"settings": settings}).save(path)
        return Saved.read(path)

    def machine_changes(self, but: str = "") -> list[str]:
        """Say how this machine differs from the file's, in anything `but` one respect."""
        machine = {name: value for name, value in self.file.machine.items() if name != but}
        return tuned.machine_changes(self.file.model_copy(update={"machine": machine}))

    def mismatches(self, identity: dict[str, Any]) -> list[str]:
        was = self.file.workload
        return [
            f"the {name} changed" for name, now in identity.items() if was.get(name, now) != now
        ]
