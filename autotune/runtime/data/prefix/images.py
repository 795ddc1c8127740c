"""Pillow's part: a file that is known to be sound is decoded only if its pixels are needed.

So a pipeline whose beginning is kept never decodes it, and the large decoded picture is not kept.
"""

import hashlib
import io
from collections.abc import Callable
from typing import Any

import PIL
from PIL import Image, ImageFile

from autotune.runtime.data.prefix import inputs
from autotune.runtime.data.prefix.memo import MISSING, Memo, MemoSite, current, key_of, using

_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "MPO")  # whose loading sets nothing but pixels and info
_MODES = ("L", "RGB", "RGBA", "I", "I;16", "F")  # which have no palette


def _site(memo: Memo) -> MemoSite:
    """Return the site under which this version of Pillow's decoded pictures are kept."""
    label = f"{memo.name}.pictures"
    site: MemoSite = memo.plans.setdefault(label, MemoSite(label, key_of(label, PIL.__version__)))
    return site


def _source(image: Any) -> Any:
    """Return the stamped path or the bytes of a picture that is still to be decoded, or None."""
    is_fresh = isinstance(image, ImageFile.ImageFile) and image.tile and image.format in _FORMATS
    if not is_fresh or image.tell() or image.decoderconfig:
        return None
    if isinstance(image.fp, io.BytesIO):
        return image.fp.getvalue()
    return inputs.file(image.fp.name) if isinstance(image.fp, io.BufferedReader) else None


def origin(image: Any) -> Any:
    """Return plain values that identify a picture that is still to be decoded, or None."""
    if isinstance(image, _Deferred):
        return image.origin
    if (found := _source(image)) is None:
        return None
    return hashlib.sha256(found).digest() if isinstance(found, bytes) else found, repr(image.tile)


def _pixels(memo: Memo, given: object, decode: Callable[[], Image.Image]) -> Image.Image:
    """Return a decoded picture, from the cache if this memo is in use."""
    if current() is not memo:  # as inside a pipeline whose result is kept in its place
        return decode()
    image: Image.Image = memo.call(_site(memo), given, decode, may_vary=False)
    return image


class _Deferred(Image.Image):
    """A converted picture that is decoded, and becomes a plain image, once anything reads it."""

    origin: Any
    decode: Callable[[], Image.Image]

    def load(self) -> Any:
        """Decode the pixels, and become a plain image."""
        decode = vars(self).pop("decode")
        del self.origin
        self.__class__ = Image.Image  # type: ignore[assignment]
        self.im = decode().im  # type: ignore[misc]
        return self.load()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def im(self) -> Any:
        self.load()
        return self.im


def convert(
    plain: Callable[..., Any], image: Any, mode: Any = None, *more: Any, **named: Any
) -> Any:
    """Stand in for `Image.convert`, and put off decoding a file that has decoded before."""
    memo = current()
    if memo is None or more or named or mode not in _MODES or not (found := _source(image)):
        return plain(image, mode, *more, **named)
    given = (origin(image), mode)
    first = None
    key = key_of("sound", given)
    if (info := memo.get(_site(memo), key)) is MISSING:
        with using(None):  # an error must come here, where the dataset may catch it
            first = plain(image, mode)
        info = first.info
        memo.put(_site(memo), key, info, {})
    elif getattr(image, "_exclusive_fp", False):
        image.fp.close()  # as decoding would have
        image.fp = io.BytesIO(found) if isinstance(found, bytes) else _Reopened(found[0])

    def decode() -> Image.Image:
        if first is not None:
            return first
        with Image.open(io.BytesIO(found) if isinstance(found, bytes) else found[0]) as again:
            return plain(again, mode)

    made = _Deferred()
    made._mode = mode
    made._size = image.size
    made.info = info
    made.origin = given
    made.decode = lambda: _pixels(memo, given, decode)
    return made


class _Reopened:
    """The file of a picture that is still to be decoded, opened again only if it ever is."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = None

    def close(self) -> None:
        """Close the file, if it was ever opened."""
        if self._file:
            self._file.close()

    def __getattr__(self, name: str) -> Any:
        vars(self)["_file"] = self._file or open(self._path, "rb")  # noqa: SIM115
        return getattr(self._file, name)


def load(plain: Callable[..., Any], image: Any) -> Any:
    """Stand in for `ImageFile.load`, and take the pixels from the cache if they are there."""
    memo = current()
    if memo is None or image.mode not in _MODES or not (given := origin(image)):
        return plain(image)

    def decode() -> Image.Image:
        plain(image)
        return image._new(image.im)

    decoded = _pixels(memo, given, decode)
    if image.tile:
        image.im = decoded.im
        image.info = decoded.info
        image.tile = []
        image.readonly = 0
        if image._exclusive_fp and image._close_exclusive_fp_after_loading:
            image.fp.close()
        image.fp = None
    return Image.Image.load(image)
