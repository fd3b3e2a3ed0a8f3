"""`hf:` sources, from folders that hold tiny models."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close

import rewrite
from rewrite.frontends.io import hub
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


@pytest.mark.sampled(one_in=3)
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


def test_a_repository_s_code_is_not_run_even_if_the_user_would_agree(monkeypatch, tmp_path):
    asked, code = [], {"AutoModel": "own.Model"}
    monkeypatch.setattr("builtins.input", lambda prompt: asked.append(prompt) or "y")
    config = {"model_type": "trocr", "architectures": ["Model"], "auto_map": code}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SourceError, match="custom code"):
        load_source(f"hf:{tmp_path}")
    assert not asked and not (tmp_path / "ran").exists()


def saved(folder, name, **sizes):
    small = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.AutoConfig.for_model(name, **small, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def test_a_model_of_spectrograms(tmp_path):
    folder = saved(tmp_path, "audio-spectrogram-transformer", max_length=36, num_mel_bins=26)
    module, x = load_source(f"hf:{folder}").module(), torch.randn(3, 36, 26)
    assert_close(module(input_values=x), hub.load(folder)[0](input_values=x))


@torch.no_grad()
def test_a_model_without_a_vocabulary_gets_characters(tmp_path):
    model, _, inputs, _ = hub.load(saved(tmp_path, "canine"))
    assert model(**inputs)["last_hidden_state"].shape == (*inputs["input_ids"].shape, 16)


def test_features_of_an_unknown_shape_ask_for_a_factory(tmp_path):
    with pytest.raises(SourceError, match=r"`input_features`; use package\.module:factory"):
        load_source(f"hf:{saved(tmp_path, 'parakeet_encoder')}")
