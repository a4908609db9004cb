"""A camera's frames, and the model's own inputs that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bnfold.arrays import Array, format_shape
from bnfold.errors import InputError
from bnfold.inputs.images import ImageFormat
from bnfold.report.messages import Refuse

_TYPES = {"uint8", "float32"}


@dataclass(frozen=True, kw_only=True)
class RawInput:
    """The model's own input is `(pixels - mean) / std`, with RGB pixels from 0 to 1, as NCHW."""

    mean: Array
    std: Array
    model_dtype: np.dtype[Any]
    frame_dtype: np.dtype[Any]
    is_channels_last: bool
    is_bgr: bool
    # The frames were asked for as float32, whatever the model is converted to.
    stays_float32: bool

    @staticmethod
    def of(given: str | Sequence[str], images: ImageFormat, example: Array) -> RawInput:
        listed = given.replace(",", " ").split() if isinstance(given, str) else given
        words = {word.lower() for word in listed}
        if not words or not words <= {*_TYPES, "nhwc", "bgr"} or words >= _TYPES:
            raise InputError(Refuse.BAD_RAW_INPUT(given=given))
        is_bgr = "bgr" in words
        is_image = example.ndim == 4 and example.dtype.kind not in "iub"
        if not is_image or (is_bgr and example.shape[1] != 3) or _is_last(example, words):
            wanted = "Nx3xHxW" if is_bgr else "NxCxHxW"
            found = format_shape(example.shape)
            raise InputError(Refuse.RAW_INPUT_SHAPE(wanted=wanted, found=found))
        channels = example.shape[1]
        images.require_fit(channels)
        return RawInput(
            mean=np.broadcast_to(np.array(images.mean, float), channels).reshape(-1, 1, 1),
            std=np.broadcast_to(np.array(images.std, float), channels).reshape(-1, 1, 1),
            model_dtype=example.dtype,
            frame_dtype=np.dtype(next(iter(words & _TYPES), example.dtype)),
            is_channels_last="nhwc" in words,
            is_bgr=is_bgr,
            stays_float32="float32" in words,
        )

    @property
    def white(self) -> float:
        return 255.0 if self.frame_dtype == np.uint8 else 1.0

    def frame_of(self, x: Array) -> Array:
        """The frame for one of the model's own inputs. The check holds the file against this."""
        pixels = self._pixels(x)
        if self.is_bgr:
            pixels = pixels[:, ::-1]
        if self.is_channels_last:
            pixels = pixels.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(pixels, self.frame_dtype)

    def nearest(self, x: Array) -> Array:
        """The nearest input of the model's own that a frame can stand for."""
        return ((self._pixels(x) / self.white - self.mean) / self.std).astype(x.dtype)

    def _pixels(self, x: Array) -> Array:
        pixels = (x.astype(np.float64) * self.std + self.mean) * self.white
        if self.frame_dtype == np.uint8:
            return np.clip(np.round(np.nan_to_num(pixels)), 0, 255)
        return pixels


def _is_last(example: Array, words: set[str]) -> bool:
    """The model has its channels last already, as one from TensorFlow does."""
    return "nhwc" in words and example.shape[3] <= 4 < example.shape[1]
