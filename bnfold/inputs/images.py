"""Image files as a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from bnfold.arrays import Array, InputSpec, is_float
from bnfold.errors import InputError
from bnfold.inputs.signals import require_generable
from bnfold.options import InputOptions
from bnfold.report.messages import Refuse

# Pillow's mode for each number of channels.
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageFormat:
    """Images become `(value / white - mean) / std`, in this shape or else the model's."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    shape: tuple[int, ...] | None = None

    @staticmethod
    def of(options: InputOptions, usual_shape: tuple[int, ...] | None = None) -> ImageFormat:
        return ImageFormat(
            mean=np.ravel(0.0 if options.mean is None else options.mean).tolist(),
            std=np.ravel(1.0 if options.std is None else options.std).tolist(),
            shape=options.shapes[0].sizes if options.shapes else usual_shape,
        )

    @staticmethod
    def fitting(mean: Any, std: Any, shape: tuple[int, ...] | None) -> ImageFormat | None:
        """What a hub says of a model's images, if that suits its input."""
        if mean and std and shape and len(shape) == 4 and len(mean) == len(std) == shape[1]:
            return ImageFormat(tuple(mean), tuple(std))
        return None

    def require_fit(self, channels: int) -> None:
        has_other_length = not {len(self.mean), len(self.std)} <= {1, channels}
        if has_other_length or 0 in self.std or not np.isfinite([*self.mean, *self.std]).all():
            raise InputError(Refuse.BAD_NORMALIZATION(channels=channels))
        if too_large := [n for n in self.mean if n > 1] or [n for n in self.std if n > 2]:
            raise InputError(Refuse.NORMALIZATION_IN_BYTES(given=f"{too_large[0]:g}"))


def image_suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}


def read_image(path: Path, specs: list[InputSpec], wanted: ImageFormat) -> Array:
    if len(specs) > 1:
        raise InputError(f"images suit a model with one input, and this one has {len(specs)}")
    (spec,) = specs or [InputSpec("image", np.dtype(np.float32), None)]
    shape = wanted.shape or spec.shape or ("n", 3, "h", "w")
    no_image = InputError(f"input {spec.name} takes {spec.describe()}, which is no image")
    if len(shape) != 4:
        raise no_image
    is_channels_last = shape[1] not in _MODES and shape[3] in _MODES
    if is_channels_last:
        shape = shape[0], shape[3], shape[1], shape[2]
    with Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
    defaults = 1, 3, image.height, image.width
    batch, channels, height, width = (
        size if isinstance(size, int) else default
        for size, default in zip(shape, defaults, strict=True)
    )
    if channels not in _MODES:
        raise no_image
    wanted.require_fit(channels)
    require_generable(spec.name, (batch, channels, height, width))
    values = _pixels(image, channels, (width, height))
    if is_float(spec.dtype):
        values = (values - np.array(wanted.mean)) / np.array(wanted.std)
    elif any(wanted.mean) or set(wanted.std) != {1}:
        raise InputError(Refuse.IDLE_NORMALIZATION())
    else:
        values = np.round(values * (65535 if spec.dtype == np.uint16 else 255))
    if not is_channels_last:
        values = values.transpose(2, 0, 1)
    return np.repeat(values[None], batch, axis=0)


def _pixels(image: Image.Image, channels: int, size: tuple[int, int]) -> Array:
    """From 0 to 1, as HWC. Pillow's own conversion would clip deep images at 255."""
    if image.mode[0] not in "IF":
        return np.atleast_3d(np.asarray(image.convert(_MODES[channels]).resize(size))) / 255
    white = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"its values run from {values.min():g} to {values.max():g} rather than from 0 to "
            f"{white}, so it is not clear what is white; pass it as a .npy array"
        )
    grey = np.clip(np.asarray(Image.fromarray(values / white).resize(size)), 0, 1)
    return np.stack([grey, grey, grey, np.ones_like(grey)][:channels], -1)
