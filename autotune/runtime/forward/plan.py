"""What is to be done to a model's graphs."""

from dataclasses import dataclass, replace

from autotune.runtime.capture.variant import Variant


@dataclass(frozen=True)
class Plan:
    variant: Variant = Variant()  # noqa: RUF009
    compile: str = "none"

    def __bool__(self) -> bool:
        return bool(self.variant) or self.compile != "none"

    @property
    def settings(self) -> list[str]:
        """The names of the settings that it carries."""
        variant = self.variant
        is_on = {
            "autocast": variant.autocast != "none",
            "tf32": variant.tf32,
            "channels_last": variant.channels_last,
            "compile": self.compile != "none",
        }
        return [name for name, on in is_on.items() if on]

    def without(self, *names: str) -> "Plan":
        if "compile" in names:
            return replace(self, compile="none").without(*set(names) - {"compile"})
        plain = {name: getattr(Variant(), name) for name in names}
        return replace(self, variant=replace(self.variant, **plain))
