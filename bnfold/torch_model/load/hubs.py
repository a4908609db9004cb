"""Models by name from timm, torchvision and Hugging Face, built to fit any given weights."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from bnfold.errors import InputError, require_extra
from bnfold.inputs.images import ImageFormat
from bnfold.options import as_names
from bnfold.report.messages import Refuse
from bnfold.torch_model.load.checkpoints import State
from bnfold.torch_model.model import SourceModule

Arguments = dict[str, Any]


def call_factory(factory: Callable[..., Any], arguments: Arguments, name: str) -> Any:
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{name} cannot be called: {error}") from error
    return factory(**arguments)


def _timm(name: str, state: State | None, arguments: Arguments) -> SourceModule:
    require_extra("hub", "timm")
    import timm

    architecture = name.partition(".")[0]
    if state and "bn_eps" not in arguments and timm.is_model(architecture):
        # Given its own weights, a builder may change the model in a way that no checkpoint records.
        source = inspect.getsource(timm.model_entrypoint(architecture))
        if re.search(r"if pretrained:(\s*#.*)*\s*kwargs.*bn_eps", source):
            raise _question(name, "bn_eps", pretrained="1e-3", default="1e-5")
    module = timm.create_model(name, **{"pretrained": not state} | arguments)
    # A fine-tuned checkpoint has its own number of classes.
    heads = module.pretrained_cfg.get("classifier") or ()
    ends = tuple(f".{head}.weight" for head in as_names(heads))
    sizes = {len(tensor) for key, tensor in (state or {}).items() if f".{key}".endswith(ends)}
    if len(sizes) == 1 and sizes != {module.num_classes}:
        module = timm.create_model(name, **{"num_classes": sizes.pop()} | arguments)
    return SourceModule.of(module)


def _torchvision(name: str, state: State | None, arguments: Arguments) -> SourceModule:
    require_extra("hub", "torchvision")
    from torchvision import models

    build, trained = models.get_model_builder(name), models.get_model_weights(name).DEFAULT
    options: Arguments = {"weights": None if state else trained}
    if "weights_backbone" in inspect.signature(build).parameters:
        options["weights_backbone"] = None
    if state and any("aux_classifier." in key for key in state):
        options["aux_loss"] = True
    # Given its own weights, a builder changes the model in ways that no checkpoint records.
    source = inspect.getsource(build) if state else ""
    if state and "aux_logits" in source:
        options["aux_logits"] = any(".aux" in f".{key.lower()}" for key in state)
        options["init_weights"] = False
    if "transform_input" in source and "transform_input" not in arguments:
        raise _question(name, "transform_input", pretrained="True", default="False")
    # The builders have no argument for it.
    epsilon = arguments.pop("bn_eps", None) if "overwrite_eps" in source else None
    if "overwrite_eps" in source and epsilon is None:
        raise _question(name, "bn_eps", pretrained="0", default="1e-5")
    module = call_factory(build, options | arguments, name)
    if epsilon is not None:
        _set_epsilon(module, epsilon)
    transforms = trained.transforms()
    crop = getattr(transforms, "crop_size", [224])
    frames = (16,) if ".video." in build.__module__ else ()
    shape = 1, 3, *frames, crop[0], crop[-1]
    mean, std = (getattr(transforms, key, None) for key in ("mean", "std"))
    return SourceModule(module, shape, images=ImageFormat.fitting(mean, std, shape))


def _set_epsilon(model: nn.Module, epsilon: object) -> None:
    if not isinstance(epsilon, int | float) or epsilon < 0:
        raise InputError(f"bn_eps is a number, zero or more, not {epsilon!r}")
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            # torch refuses zero, and this changes no float32.
            layer.eps = max(epsilon, 1e-30)


def _question(name: str, argument: str, *, pretrained: str, default: str) -> InputError:
    return InputError(
        Refuse.IMPLIED_ARGUMENT(
            name=name, argument=argument, pretrained=pretrained, default=default
        )
    )


def _hugging_face(name: str, state: State | None, arguments: Arguments) -> SourceModule:
    require_extra("hub", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config, unused = transformers.AutoConfig.from_pretrained(
        name, **arguments | {"trust_remote_code": False, "return_unused_kwargs": True}
    )
    if unknown := unused.keys() & arguments.keys():
        raise InputError(f"the configuration of hf:{name} has no {min(unknown)}")
    is_timm = config.model_type == "timm_wrapper"
    if is_timm and config.model_args:
        # timm saves this, and transformers would pass it twice.
        config.model_args.pop("num_classes", None)
    usual = "TimmWrapperForImageClassification" if is_timm else "AutoModel"
    kind = getattr(transformers, (config.architectures or [usual])[0])
    if kind is transformers.AutoModel:
        kind = transformers.MODEL_MAPPING[type(config)]
    # The library renames keys as it saves and loads, so its own files have to go through it.
    source = {
        "pretrained_model_name_or_path": None if state else name,
        "state_dict": state and dict(state),
    }
    module, loading = kind.from_pretrained(**source, config=config, output_loading_info=True)
    missing = sorted(key for key in loading["missing_keys"] if "num_batches_tracked" not in key)
    if missing and not state:
        raise InputError(f"hf:{name} has no weights for {', '.join(missing[:6])}")
    extra = [key for key in loading["unexpected_keys"] if "num_batches_tracked" not in key]
    found = SourceModule(module, has_given_weights=not (missing or extra))
    if module.main_input_name != "pixel_values":
        return found
    size = getattr(config, "image_size", None) or 224
    sides = (size, size) if isinstance(size, int) else tuple(size)
    shape = (
        config.pretrained_cfg["input_size"]
        if is_timm
        else (getattr(config, "num_channels", 3), *sides)
    )
    settings = config.pretrained_cfg if is_timm else _preprocessing(name)
    images = ImageFormat.fitting(settings.get("mean"), settings.get("std"), (1, *shape))
    return replace(found, shape=(1, *shape), images=images)


def _preprocessing(name: str) -> dict[str, Any]:
    """Only the usual kind, which scales pixels to 1 and then normalizes them."""
    from transformers import ImageProcessingMixin

    with suppress(OSError):
        given = ImageProcessingMixin.get_image_processor_dict(name)[0]
        is_scaled = (
            given.get("do_rescale", True) and given.get("rescale_factor", 1 / 255) == 1 / 255
        )
        if is_scaled and given.get("do_normalize") and not given.get("rescale_offset"):
            return {"mean": given.get("image_mean"), "std": given.get("image_std")}
    return {}


HUBS: dict[str, Callable[[str, State | None, Arguments], SourceModule]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "hf": _hugging_face,
}
