"""The jobs that `models.py` measures: pretrained models as their users load them, and inputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, ...]


class FirstOutput(nn.Module):
    """A Hugging Face model as a function from tensors to one tensor, which every peer takes."""

    def __init__(self, model: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


@dataclass(frozen=True)
class Job:
    checkpoint: str
    title: str
    shapes: tuple[tuple[int, ...], ...]
    """Of each batch. One run of the job takes them all in turn."""
    input: str = "input_ids"
    part: str = ""
    has_attention: bool = True
    classifies: bool = False
    """Whether the model gives logits, for batches as a server gets them."""

    @property
    def is_text(self) -> bool:
        return self.input == "input_ids"

    @property
    def dynamic_shapes(self) -> Any:
        free = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
        return ((free, free),) if len(self.shapes) > 1 else None

    def load(self, attention: str | None = None) -> nn.Module:
        """With the model's default attention, unless another is named."""
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind = "AutoModelForSequenceClassification" if self.classifies else "AutoModel"
        model = getattr(transformers, kind).from_pretrained(
            self.checkpoint,
            dtype=torch.float32,
            attn_implementation=attention if self.has_attention else None,
        )
        model.config.use_cache = False
        names = (self.input, "attention_mask") if self.is_text else (self.input,)
        return FirstOutput(model.get_submodule(self.part), names).eval()

    def batches(self) -> list[Batch]:
        generator = torch.Generator().manual_seed(0)
        if not self.is_text:
            return [(torch.randn(shape, generator=generator),) for shape in self.shapes]
        padding = partial(_requests, generator=generator) if self.classifies else _padding
        return [
            (torch.randint(999, 9999, shape, generator=generator), padding(*shape))
            for shape in self.shapes
        ]


def _padding(rows: int, length: int) -> Tensor:
    """The first text fills its row, and the last one half of it."""
    return (torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]).long()


def _requests(rows: int, length: int, generator: torch.Generator) -> Tensor:
    """Unsorted texts, from a quarter of the row to all of it. Most are short."""
    lengths = torch.logspace(-1, 0, rows, base=4)[torch.randperm(rows, generator=generator)]
    return (torch.arange(length) < length * lengths[:, None]).long()


_MINILM, _PICTURE = "sentence-transformers/all-MiniLM-L6-v2", ((1, 3, 224, 224),)
JOBS = {
    "embed": Job(
        _MINILM, "MiniLM, 6 shapes", ((4, 23), (2, 9), (16, 61), (3, 128), (8, 37), (5, 14))
    ),
    "query": Job(_MINILM, "MiniLM, 12 tokens", ((1, 12),)),
    "whisper": Job(
        "openai/whisper-tiny", "tiny encoder, 30 s", ((1, 80, 3000),), "input_features", "encoder"
    ),
    "bert": Job("google-bert/bert-base-uncased", "base, 384 tokens", ((1, 384),)),
    "vit": Job("google/vit-base-patch16-224", "base, 224 px", _PICTURE, "pixel_values"),
    "resnet": Job(
        "microsoft/resnet-50", "50 layers, 224 px", _PICTURE, "pixel_values", has_attention=False
    ),
    "prefill": Job("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2, 512 tokens", ((1, 512),)),
    "rerank": Job(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "MiniLM, padded",
        ((16, 160), (16, 120)),
        classifies=True,
    ),
    "classify": Job(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "DistilBERT, padded",
        ((16, 64), (16, 48)),
        classifies=True,
    ),
}
