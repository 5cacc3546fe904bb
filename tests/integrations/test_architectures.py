"""Every kind of model, by both routes, against its own float outputs."""

import pytest
import torch
import transformers as tf
from oracle import relative_error
from safetensors.torch import load_file

import anybit
from anybit.integrations.transformers.quantize import quantize_to_folder

IDS = torch.arange(3, 27).view(2, 12)
TEXT, PAIR = {"input_ids": IDS}, {"input_ids": IDS, "decoder_input_ids": IDS}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
WIDE = SIZES | {"intermediate_size": 96}
DECODER = WIDE | {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
WHISPER = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))
}
MODELS = {
    "gpt2": (tf.GPT2LMHeadModel, SIZES, TEXT),
    "opt": (tf.OPTForCausalLM, SIZES | {"ffn_dim": 96}, TEXT),
    "falcon": (tf.FalconForCausalLM, SIZES, TEXT),
    "neox": (tf.GPTNeoXForCausalLM, WIDE, TEXT),
    "gemma": (tf.Gemma2ForCausalLM, DECODER, TEXT),
    "mixtral": (tf.MixtralForCausalLM, DECODER | {"num_local_experts": 2}, TEXT),
    "bert": (tf.BertForMaskedLM, WIDE, TEXT),
    "t5": (
        tf.T5ForConditionalGeneration,
        {"d_model": 64, "d_ff": 96, "num_layers": 2, "vocab_size": 99},
        PAIR,
    ),
    "marian": (
        tf.MarianMTModel,
        WHISPER | {"d_model": 64, "vocab_size": 99, "pad_token_id": 0, "decoder_start_token_id": 0},
        PAIR,
    ),
    "vit": (
        tf.ViTForImageClassification,
        WIDE | {"image_size": 32, "num_labels": 20},
        {"pixel_values": torch.ones(2, 3, 32, 32).cumsum(-1).sin()},
    ),
    "whisper": (
        tf.WhisperForConditionalGeneration,
        WHISPER | {"d_model": 64, "max_source_positions": 10},
        {"input_features": torch.ones(2, 80, 20).cumsum(1).sin(), "decoder_input_ids": IDS},
    ),
}


@pytest.mark.filterwarnings("ignore:The fit is unweighted")
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_quantizes_saves_and_reloads(name, streamed, tmp_path):
    kind, settings, inputs = MODELS[name]
    model, config = kind(kind.config_class(**settings)).eval(), anybit.QuantConfig("int8")
    expected, count = model(**inputs).logits, model.num_parameters()
    if streamed:
        model.save_pretrained(tmp_path / "float")
        model, report = kind.from_pretrained(
            tmp_path / "float", quantization_config=config, output_loading_info=True
        )
        assert not any(report.values())
    else:
        anybit.quantize(model, config, calibration=[inputs])
    assert model.num_parameters() == count  # ties are kept
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear | tf.Conv1D)]
    assert all(isinstance(each.weight, anybit.QuantizedTensor) for each in layers)
    assert 0 < relative_error(model(**inputs).logits, expected) < 0.04

    model.save_pretrained(tmp_path / "quantized")
    again, report = kind.from_pretrained(tmp_path / "quantized", output_loading_info=True)
    assert not any(report.values()) and again.num_parameters() == count
    assert torch.equal(again(**inputs).logits, model(**inputs).logits)
    if streamed:  # the command writes the same, without holding it
        quantize_to_folder(str(tmp_path / "float"), tmp_path / "written", config)
        written, saved = (
            load_file(tmp_path / each / "model.safetensors") for each in ("written", "quantized")
        )
        torch.testing.assert_close(written, saved, rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*unweighted")
@pytest.mark.parametrize(
    ("task", "name", "prompt", "answer"),
    [
        ("fill-mask", "google-bert/bert-base-uncased", "The capital of France is [MASK].", "paris"),
        ("text-generation", "openai-community/gpt2", "One, two, three, four,", "five"),
    ],
)
@pytest.mark.slow
def test_real_models_keep_their_answers(hub, task, name, prompt, answer):
    pipeline = tf.pipeline(
        task, str(hub(name)), model_kwargs={"quantization_config": anybit.QuantConfig()}
    )
    options = {"max_new_tokens": 1, "do_sample": False} if task == "text-generation" else {}
    assert pipeline.model.get_input_embeddings().weight.format == "int6"
    assert answer in str(pipeline(prompt, **options)[0])


@pytest.mark.filterwarnings("error:.*unweighted")
@pytest.mark.slow
def test_real_t5_translates(hub):
    folder = hub("google/flan-t5-small")
    model, tokenizer = (
        tf.AutoModelForSeq2SeqLM.from_pretrained(folder),
        tf.AutoTokenizer.from_pretrained(folder),
    )
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    assert "Haus" in tokenizer.decode(
        anybit.quantize(model).generate(**inputs, max_new_tokens=12)[0]
    )
