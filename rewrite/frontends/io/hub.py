"""Hugging Face models, with example inputs made from their configuration."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from rewrite.values import first_line

# Export takes a size of 1 for a constant, and equal sizes for one and the same.
_BATCH, _TOKENS, _DECODER_TOKENS = 2, 16, 7
_SAMPLES, _PIXELS, _CHARACTERS = 16000, 224, 128
# The inputs whose second axis is a length that may vary.
_SEQUENCES = ("input_ids", "attention_mask", "decoder_input_ids", "input_values")


class HubError(Exception):
    """A model cannot be fetched, or takes inputs of a kind that cannot be made up."""


class _TensorOutputs(nn.Module):
    """Returns a plain dict, so that the saved program loads without transformers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    # Export cannot give dynamic shapes to `**kwargs`.
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_values: Tensor | None = None,
        input_features: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
    ) -> dict[str, Tensor]:
        given = {name: value for name, value in locals().items() if isinstance(value, Tensor)}
        outputs = self.model(**given)
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def load(model_id: str) -> tuple[nn.Module, tuple[()], dict[str, Tensor], Any]:
    """A model by its name on the hub or its folder, as a factory gives one.

    It is in eval mode, and has no key-value cache.
    """
    model = _pretrained(model_id)
    try:
        inputs = _example_inputs(model)
    except AttributeError as error:  # its configuration has other names for the sizes
        raise _no_example(model) from error
    dynamic = {
        name: dict.fromkeys((0, 1) if name in _SEQUENCES else (0,), Dim.AUTO) for name in inputs
    }
    wrapper = type(type(model).__name__, (_TensorOutputs,), {})  # errors name the class
    return wrapper(model).eval(), (), inputs, dynamic


def _pretrained(model_id: str) -> Any:
    model_id = os.path.expanduser(model_id)  # a shell leaves `hf:~/model` as it is
    if (model_id.startswith(".") or os.path.isabs(model_id)) and not os.path.isdir(model_id):
        raise HubError("no such folder")
    try:
        import transformers
    except ImportError as error:
        raise HubError("this needs transformers, which the `hf` extra installs") from error
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(model_id, trust_remote_code=False)
        config.use_cache, config.return_dict = False, True
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        models = (k for k in named if isinstance(k, type) and issubclass(k, nn.Module))
        kind: Any = next(models, transformers.AutoModel)
        return kind.from_pretrained(
            model_id, config=config, attn_implementation="eager", trust_remote_code=False
        )
    except Exception as error:
        raise HubError(f"transformers cannot load it: {first_line(error)}") from error


def _example_inputs(model: Any) -> dict[str, Tensor]:
    config, random = model.config, torch.Generator().manual_seed(0)
    parameters = inspect.signature(model.forward).parameters

    def tokens(length: int) -> Tensor:
        # A model of characters has no vocabulary.
        vocabulary = getattr(config.get_text_config(), "vocab_size", _CHARACTERS)
        return torch.randint(vocabulary, (_BATCH, length), generator=random)

    def noise(*shape: int) -> Tensor:
        return torch.randn(_BATCH, *shape, generator=random).to(model.dtype)

    def image(vision: Any) -> Tensor:
        size = getattr(vision, "image_size", None) or _PIXELS
        sides = (size, size) if isinstance(size, int) else size
        return noise(getattr(vision, "num_channels", 3), *sides)

    main = model.main_input_name
    if main == "input_ids":
        inputs = {main: tokens(_TOKENS)}
        if "attention_mask" in parameters:
            inputs["attention_mask"] = torch.ones_like(inputs[main])
            inputs["attention_mask"][-1, _TOKENS // 2 :] = 0
        if "pixel_values" in parameters and hasattr(config, "vision_config"):
            inputs["pixel_values"] = image(config.vision_config)
    elif main == "pixel_values":
        inputs = {main: image(getattr(config, "encoder", config))}
    elif main == "input_values" and {"num_mel_bins", "max_length"} <= vars(config).keys():
        inputs = {main: noise(config.max_length, config.num_mel_bins)}  # a spectrogram
    elif main == "input_values":
        inputs = {main: noise(_SAMPLES)}
    elif main == "input_features":
        inputs = {main: noise(config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise _no_example(model)
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = tokens(_DECODER_TOKENS)
    return inputs


def _no_example(model: Any) -> HubError:
    name = model.main_input_name
    return HubError(f"cannot make up an example of `{name}`; use package.module:factory")
