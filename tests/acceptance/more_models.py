"""Architectures beyond the zoo's, each with a spelling of its own."""

from tests.acceptance.zoo import _BERT, _GQA, _TEXT, _VIT, FFN, HEADS, IMAGE, VOCAB, WIDTH, Spec

_SWIN = dict(patch_size=4, embed_dim=WIDTH, depths=[2], num_heads=[HEADS], window_size=4)
_XLNET = dict(d_model=WIDTH, n_layer=2, n_head=HEADS, d_inner=FFN, d_head=WIDTH // HEADS)

SPECS = {
    "beit": Spec("image", 2, dict(_VIT, intermediate_size=FFN, use_relative_position_bias=True)),
    "codegen": Spec("text", 2, dict(_TEXT, rotary_dim=8)),
    "cohere": Spec("text", 2, _GQA),
    "ctrl": Spec("text", 2, dict(_TEXT, dff=FFN)),
    "gpt_bigcode": Spec("text", 2, _TEXT),
    "modernbert": Spec("text", 2, dict(_BERT, local_attention=4, cls_token_id=1, sep_token_id=2)),
    "mpt": Spec("text", 2, dict(_TEXT, max_seq_len=32)),
    "olmo2": Spec("text", 2, _GQA),
    "qwen3": Spec("text", 2, dict(_GQA, head_dim=16)),
    "squeezebert": Spec("text", 2, dict(_BERT, embedding_size=WIDTH)),
    "swinv2": Spec("image", 2, dict(_SWIN, image_size=IMAGE)),
    "xlm": Spec("text", 2, dict(vocab_size=VOCAB, emb_dim=WIDTH, n_layers=2, n_heads=HEADS)),
    "xlnet": Spec("text", 2, dict(_XLNET, vocab_size=VOCAB)),
}
