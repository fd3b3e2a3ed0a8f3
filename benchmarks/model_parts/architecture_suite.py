"""Twenty architectures with random weights, each at the width of a published model.

The deep ones have fewer layers than that model, and the text models fewer experts and words.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

WORDS = 8192


class Architecture(NamedTuple):
    title: str
    given: str
    make: Callable[[], nn.Module]
    inputs: Callable[[], dict[str, Tensor]]

    def build(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """The model in eval mode, and its inputs."""
        torch.manual_seed(0)
        model, inputs = self.make().eval().requires_grad_(False), self.inputs()
        # A gain that starts at zero would hide its whole branch from the comparison with eager.
        for weight in model.parameters():
            if weight.min() == weight.max():
                weight += torch.randn_like(weight) * 0.1 / weight[0].numel() ** 0.5
        # Without the statistics of real activations, these would fade with each layer.
        if norms := [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)]:
            for norm in norms:
                norm.train().momentum = 1.0
            model(**inputs)
        return model.eval(), inputs


def _transformers(kind: str, **config: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        from transformers import AutoConfig, AutoModel

        return AutoModel.from_config(AutoConfig.for_model(kind, **config))

    return make


def _text(title: str, kind: str, tokens: int, **config: Any) -> Architecture:
    names = ["input_ids", *["decoder_input_ids"] * ("num_decoder_layers" in config)]
    make = _transformers(kind, vocab_size=WORDS, pad_token_id=0, **config)
    return Architecture(
        title,
        f"{tokens} tokens",
        make,
        lambda: {name: torch.randint(1, WORDS, (1, tokens)) for name in names},
    )


def _timm(title: str, name: str, batch: int, side: int, **config: Any) -> Architecture:
    def make() -> nn.Module:
        import timm

        return timm.create_model(name, **config)

    return Architecture(title, f"{batch} x {side} px", make, _noise(x=(batch, 3, side, side)))


def _diffusers(name: str, part: str = "", **config: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import diffusers

        return getattr(diffusers, name)(**config).get_submodule(part)

    return make


def _noise(**shapes: tuple[int, ...]) -> Callable[[], dict[str, Tensor]]:
    return lambda: {name: torch.randn(shape) for name, shape in shapes.items()}


def _decoder(layers: int, width: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    sizes = dict(num_hidden_layers=layers, hidden_size=width, num_attention_heads=heads)
    return dict(**sizes, num_key_value_heads=kv_heads, **more)


# fmt: off
ARCHITECTURES = {
    "qwen3": _text("Qwen3 0.6B, 4 layers", "qwen3", 256, **_decoder(
        4, 1024, 16, 8, head_dim=128, intermediate_size=3072)),
    "gemma3": _text("Gemma 3 270M, 6 layers", "gemma3_text", 768, **_decoder(
        6, 640, 4, 1, head_dim=256, intermediate_size=2048, sliding_window=512)),
    "qwen3_moe": _text("Qwen3 30B-A3B, 2 layers of 16 experts", "qwen3_moe", 128, **_decoder(
        2, 2048, 32, 4, head_dim=128, moe_intermediate_size=768, num_experts=16,
        num_experts_per_tok=8, norm_topk_prob=True)),
    "gpt_oss": _text("gpt-oss 20B, 1 layer of 8 experts", "gpt_oss", 128, **_decoder(
        1, 2880, 64, 8, intermediate_size=2880, num_local_experts=8)),
    "deepseek_v3": _text(
        "DeepSeek-V3 as in Moonlight, 2 layers, 16 experts", "deepseek_v3", 128, **_decoder(
        2, 2048, 16, 16, intermediate_size=11264, moe_intermediate_size=1408, q_lora_rank=None,
        n_routed_experts=16, num_experts_per_tok=6, n_shared_experts=2, n_group=1, topk_group=1,
        first_k_dense_replace=1)),
    "qwen3_5": _text("Qwen3.5 0.8B, 4 layers", "qwen3_5_text", 256, **_decoder(
        4, 1024, 8, 2, head_dim=256, intermediate_size=3584, linear_num_value_heads=16)),
    "modernbert": _text("ModernBERT base, 6 layers", "modernbert", 512, num_hidden_layers=6,
        bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2),
    "t5": _text("T5 1.1 base, 3 + 3 layers", "t5", 256, d_model=768, d_ff=2048, num_heads=12,
        num_layers=3, num_decoder_layers=3, feed_forward_proj="gated-gelu"),
    "dinov3": Architecture("DINOv3 ViT-B/16, 6 layers", "2 x 224 px", _transformers(
        "dinov3_vit", hidden_size=768, intermediate_size=3072, num_attention_heads=12,
        num_hidden_layers=6, num_register_tokens=4), _noise(pixel_values=(2, 3, 224, 224))),
    "wav2vec2": Architecture("wav2vec 2.0 base, 4 layers", "3 s", _transformers(
        "wav2vec2", num_hidden_layers=4), _noise(input_values=(1, 48000))),
    "convnext_v2": _timm("ConvNeXt V2 tiny", "convnextv2_tiny", 2, 224),
    "efficientnet_v2": _timm("EfficientNetV2 S", "tf_efficientnetv2_s", 2, 300),
    "mobilenet_v4": _timm("MobileNetV4 medium", "mobilenetv4_conv_medium", 8, 256),
    "swin_v2": _timm("Swin V2 tiny", "swinv2_tiny_window8_256", 2, 256),
    "eva02": _timm("EVA-02 small, 6 layers", "eva02_small_patch14_336", 2, 336, depth=6),
    "maxvit": _timm("MaxViT tiny", "maxvit_tiny_tf_224", 2, 224),
    "unet": Architecture("Stable Diffusion's UNet, 2 levels", "16 x 16 latents", _diffusers(
        "UNet2DConditionModel", block_out_channels=(320, 640), layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",) * 2, up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=768),
        _noise(sample=(1, 4, 16, 16), timestep=(1,), encoder_hidden_states=(1, 77, 768))),
    "flux": Architecture("FLUX.1, 1 + 1 layers", "64 + 32 tokens", _diffusers(
        "FluxTransformer2DModel", num_layers=1, num_single_layers=1),
        _noise(hidden_states=(1, 64, 64), encoder_hidden_states=(1, 32, 4096), timestep=(1,),
               pooled_projections=(1, 768), img_ids=(64, 3), txt_ids=(32, 3))),
    "sana": Architecture("Sana 0.6B, 3 layers", "16 x 16 latents", _diffusers(
        "SanaTransformer2DModel", num_layers=3, num_attention_heads=36, cross_attention_dim=1152,
        num_cross_attention_heads=16, cross_attention_head_dim=72),
        _noise(hidden_states=(1, 32, 16, 16), encoder_hidden_states=(1, 64, 2304), timestep=(1,))),
    "vae": Architecture("Stable Diffusion's VAE decoder", "12 x 12 latents", _diffusers(
        "AutoencoderKL", "decoder", block_out_channels=(128, 256, 512, 512), layers_per_block=2,
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4),
        _noise(sample=(1, 4, 12, 12))),
}
# fmt: on
