"""`hf:` sources, from folders that hold tiny models."""

import sys

import pytest
import torch
from torch.testing import assert_close

import rewrite
from rewrite.frontends.io.sources import SourceError, load_source

transformers = pytest.importorskip("transformers")

from tests.acceptance import zoo  # noqa: E402

KINDS = {
    "gpt2": ("AutoModelForCausalLM", {"input_ids", "attention_mask"}),
    "vit": ("AutoModelForImageClassification", {"pixel_values"}),
    "whisper": ("AutoModelForSpeechSeq2Seq", {"input_features", "decoder_input_ids"}),
    "wav2vec2": ("AutoModelForCTC", {"input_values"}),
}
ONE_LAYER = {"num_hidden_layers": 1, "encoder_layers": 1, "decoder_layers": 1}


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_a_model_is_exported_with_its_head_for_other_sizes(name, tmp_path):
    auto, names = KINDS[name]
    spec = zoo.SPECS[name]
    sizes = {key: ONE_LAYER.get(key, value) for key, value in spec.config.items()}
    model = getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(name, **sizes)
    )
    model.eval().save_pretrained(tmp_path)
    program = load_source(f"hf:{tmp_path}")
    result = rewrite.optimize(program)
    assert result.report.counts["attention"] == spec.sites // 2

    example = program.example_inputs[1]
    assert set(example) == names
    inputs = {key: x[:1] if x.dim() > 2 else x[:1, :-3] for key, x in example.items()}
    outputs = result.module(**inputs)
    assert type(outputs) is dict
    assert_close(outputs["logits"], model(**inputs).logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_model_in_the_home_folder_that_is_set_to_return_tuples(tmp_path, monkeypatch):
    sizes = zoo.SPECS["bert"].config | {"num_hidden_layers": 1, "return_dict": False}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).eval()
    model.save_pretrained(tmp_path / "bert")
    monkeypatch.setenv("HOME", str(tmp_path))
    program = load_source("hf:~/bert")
    inputs = program.example_inputs[1]
    assert_close(program.module()(**inputs)["logits"], model(**inputs)[0])


def test_a_missing_folder_is_not_taken_for_a_name(tmp_path):
    with pytest.raises(SourceError, match="no such folder"):
        load_source(f"hf:{tmp_path}/absent")


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(SourceError, match="transformers cannot load it"):
        load_source(f"hf:{tmp_path}")


def test_without_transformers_the_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SourceError, match="`hf` extra"):
        load_source(f"hf:{tmp_path}")
