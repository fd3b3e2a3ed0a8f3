"""The pretrained models that `models.py` measures, and their inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


class FirstOutput(nn.Module):
    """A Hugging Face model as a function from one tensor to one tensor, which every peer takes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


@dataclass(frozen=True)
class Workload:
    checkpoint: str
    auto_class: str
    size: str
    shape: tuple[int, ...]  # of one input; a single size is a number of tokens
    part: str = ""
    has_attention: bool = True

    @property
    def takes_tokens(self) -> bool:
        return len(self.shape) == 1

    def load(self, attention: str = "eager") -> nn.Module:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options: dict[str, Any] = {"attn_implementation": attention} if self.has_attention else {}
        auto = getattr(transformers, self.auto_class)
        model = auto.from_pretrained(self.checkpoint, dtype=torch.float32, **options)
        model.config.use_cache = False
        return FirstOutput(model.get_submodule(self.part)).eval()

    def example(self, batch: int = 1, tokens: int | None = None) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        if self.takes_tokens:
            return torch.randint(1000, 20000, (batch, tokens or self.shape[0]), generator=generator)
        return torch.randn(batch, *self.shape, generator=generator)


WORKLOADS = {
    "whisper-tiny": Workload(
        "openai/whisper-tiny", "AutoModel", "encoder, 30 s", (80, 3000), part="encoder"
    ),
    "resnet-50": Workload(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        "224 px",
        (3, 224, 224),
        has_attention=False,
    ),
    "bert-base": Workload("google-bert/bert-base-uncased", "AutoModel", "384 tokens", (384,)),
    "gpt2": Workload("openai-community/gpt2", "AutoModelForCausalLM", "512 tokens", (512,)),
    "SmolLM2-135M": Workload(
        "HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM", "512 tokens", (512,)
    ),
}
