"""`make_loader`: what a DataLoader would yield, on the device, as fast as the settings allow."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from autotune.runtime import distributed
from autotune.runtime.data.reader import Reader
from autotune.runtime.data.transfer import Transfer
from autotune.runtime.process import device_of, usable
from autotune.settings import Settings

_OVERRIDES = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
_FOR_WORKERS = ("timeout", "multiprocessing_context")


def _delegated(name: str) -> Any:
    """An attribute of the real DataLoader, so that setting it does what it does there."""
    return property(
        lambda loader: getattr(loader.source, name),
        lambda loader, value: setattr(loader.source, name, value),
    )


class Loader(Reader):
    dataset, collate_fn, generator = map(_delegated, ("dataset", "collate_fn", "generator"))
    sampler, batch_sampler = map(_delegated, ("sampler", "batch_sampler"))
    batch_size, drop_last = map(_delegated, ("batch_size", "drop_last"))

    def __init__(
        self, dataset: Any, settings: Settings, train: bool, options: dict[str, Any]
    ) -> None:
        settings = usable(settings)
        settings = settings.replace(**{k: options.pop(k) for k in _OVERRIDES if k in options})
        if options.get("batch_sampler") is None:
            options.setdefault("batch_size", settings.batch_size)
            stream = isinstance(dataset, IterableDataset)
            sharded = train and not stream and distributed.world_size() > 1
            if sharded and options.get("sampler") is None:
                options["sampler"] = distributed.Shard(dataset, bool(options.pop("shuffle", None)))
        later = {name: options.pop(name) for name in _FOR_WORKERS if name in options}
        source = DataLoader(dataset, **options)
        source.num_workers = 1  # without which it refuses these
        for name, value in later.items():
            setattr(source, name, value)
        source.num_workers, self.device = 0, device_of(settings)
        super().__init__(source, settings, Transfer(settings), train)

    def __len__(self) -> int:
        return len(self.source)


def make_loader(dataset: Any, settings: Settings, *, train: bool = True, **options: Any) -> Loader:
    """A loader with the tuned settings. `options` are DataLoader's, and override the settings.

    `train=False` is for validation data: it is never sharded, and never cached on the device.
    """
    return Loader(dataset, settings, train, options)
