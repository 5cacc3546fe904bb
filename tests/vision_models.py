"""Small random vision-language models, with their processors."""

import json

import numpy as np
import torch
import transformers as tf
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = [
    *("<pad>", "<end>", "<s>", "<image>", "<soft>", "<open>", "<close>", "<video>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|python_tag|>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
ID = {token: index for index, token in enumerate(SPECIAL)}
_SYMBOLS = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
_WIDE = {"initializer_range": 0.1, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _WIDE | {
    "vocab_size": len(_SYMBOLS), "hidden_size": 64, "intermediate_size": 96, "head_dim": 16,
    "num_key_value_heads": 2, "max_position_embeddings": 512,
    "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2,
}  # fmt: skip
_TOWER = _WIDE | {"hidden_size": 32, "intermediate_size": 48, "image_size": 32, "patch_size": 8}
_SQUARE = {"height": 32, "width": 32}
_QWEN_IDS = {
    "image_token_id": ID["<image>"], "video_token_id": ID["<video>"],
    "vision_start_token_id": ID["<open>"], "vision_end_token_id": ID["<close>"],
}  # fmt: skip
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 16**2, "longest_edge": 48**2}}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_QWEN3_TOWER = _QWEN_TOWER | {
    "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64, "num_position_embeddings": 16
}  # fmt: skip
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [3, 3, 2]}}


def _template(placeholder, start="<s>"):
    return (
        start + "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{% if part.type == 'image' %}" + placeholder
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )  # fmt: skip


def _idefics3():
    config = tf.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_TOWER,
        image_token_id=ID["<image>"],
        pad_token_id=0,
    )
    pixels = tf.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    return config, tf.Idefics3Processor, pixels, {"image_seq_len": 4}, _template("<image>")


def _llava():
    config = tf.LlavaConfig(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_TOWER | {"model_type": "clip_vision_model"},
        image_token_index=ID["<image>"],
    )
    pixels = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
    options = {"patch_size": 8, "num_additional_image_tokens": 1}
    options["vision_feature_select_strategy"] = "default"
    return config, tf.LlavaProcessor, pixels, options, _template("<image>", start="")


def _gemma3():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    config = tf.Gemma3Config(
        text_config=_TEXT | layers | {"query_pre_attn_scalar": 16},
        vision_config=_TOWER,
        mm_tokens_per_image=16,
        image_token_index=ID["<soft>"],
        boi_token_index=ID["<open>"],
        eoi_token_index=ID["<close>"],
    )
    pixels = tf.Gemma3ImageProcessorPil(size=_SQUARE)
    return config, tf.Gemma3Processor, pixels, {"image_seq_length": 16}, _template("<open>")


def _gemma4():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 80}
    layers |= {"global_head_dim": 16, "use_bidirectional_attention": "vision"}
    layers |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": len(_SYMBOLS)}
    tower = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_key_value_heads": 4}
    config = tf.Gemma4Config(
        text_config=_TEXT | layers,
        vision_config=_WIDE | tower | {"patch_size": 2, "position_embedding_size": 64},
        image_token_id=ID["<image>"],
        video_token_id=ID["<video>"],
        audio_token_id=ID["<soft>"],
    )
    pixels = tf.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
    options = {"feature_extractor": tf.Gemma4AudioFeatureExtractor()}
    return config, tf.Gemma4Processor, pixels, options, _template("<image>")


def _qwen(config, processor):
    pixels = tf.Qwen2VLImageProcessorPil(**_QWEN_PIXELS)
    return config, processor, pixels, {}, _template("<open><image><close>")


def _qwen2_vl():
    tower = _QWEN_TOWER | {"embed_dim": 32, "hidden_size": 64}
    config = tf.Qwen2VLConfig(text_config=_TEXT | _AXES, vision_config=tower, **_QWEN_IDS)
    return _qwen(config, tf.Qwen2VLProcessor)


def _qwen3_vl():
    tower = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
    config = tf.Qwen3VLConfig(text_config=_TEXT | _AXES, vision_config=tower, **_QWEN_IDS)
    return _qwen(config, tf.Qwen3VLProcessor)


def _qwen3_5():
    text = _TEXT | {"layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{kind}_head_dim": 16 for kind in ("key", "value")}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text["rope_parameters"] = _AXES["rope_parameters"] | {"partial_rotary_factor": 1.0}
    config = tf.Qwen3_5Config(text_config=text, vision_config=_QWEN3_TOWER, **_QWEN_IDS)
    return _qwen(config, tf.Qwen3VLProcessor)


def _mllama():
    tower = {"attention_heads": 4, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = tf.MllamaConfig(
        text_config=_TEXT | {"cross_attention_layers": [1]},
        vision_config=_TOWER | tower | {"vision_output_dim": 64},
        image_token_index=ID["<image>"],
    )
    pixels = tf.MllamaImageProcessorPil(size=_SQUARE)
    return config, tf.MllamaProcessor, pixels, {}, _template("<image>")


def _paligemma():
    config = tf.PaliGemmaConfig(
        text_config=_TEXT | {"model_type": "gemma2", "query_pre_attn_scalar": 16},
        vision_config=_TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=ID["<image>"],
        projection_dim=64,
        hidden_size=64,
    )
    pixels = tf.SiglipImageProcessorPil(size=_SQUARE)
    pixels.image_seq_length = 16
    return config, tf.PaliGemmaProcessor, pixels, {}, None


FAMILIES = {
    each.__name__[1:]: each
    for each in (
        *(_idefics3, _llava, _gemma3, _gemma4, _qwen2_vl, _qwen3_vl, _qwen3_5),
        *(_mllama, _paligemma),
    )
}


def _tokenizer(family):
    bytewise = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(_SYMBOLS)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(SPECIAL)
    bytewise.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    named = {"image_token": "<soft>" if family == "gemma3" else "<image>", "video_token": "<video>"}
    named |= {
        "boi_token": "<open>",
        "eoi_token": "<close>",
        "boa_token": "<open>",
        "eoa_token": "<close>",
    }
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        pad_token="<pad>",
        eos_token="<end>",
        bos_token="<s>",
        extra_special_tokens=named,
    )


def build(family, folder):
    """Saves it as older checkpoints are, with the template in chat_template.json. Returns the
    module and its processor."""
    config, kind, pixels, options, template = FAMILIES[family]()
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():  # gates and projections that start shut
        if not parameter.any():
            parameter.data.normal_(std=0.3)
    tokenizer = _tokenizer(family)
    for part in (model, tokenizer, pixels):
        part.save_pretrained(folder)
    settings = {
        key: json.loads(each.to_json_string()) if key == "feature_extractor" else each
        for key, each in options.items()
    }
    settings["processor_class"] = kind.__name__
    (folder / "processor_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))

    class WithoutVideo(kind):
        def check_argument_for_proper_class(self, name, argument):
            pass

    if "video_processor" in kind.get_attributes():
        options = options | {"video_processor": None}
    parts = {"image_processor": pixels, "tokenizer": tokenizer, "chat_template": template}
    return model, WithoutVideo(**parts, **options)


def picture(seed, size=(56, 40)):
    noise = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.NEAREST)


def asked(*parts):
    """A user's message of texts and images."""
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in parts
    ]
    return {"role": "user", "content": content}


def drawing(shape, colour, word=""):
    """For real models."""
    image = Image.new("RGB", (512, 512), "white")
    draw = ImageDraw.Draw(image)
    getattr(draw, shape)((96, 96, 416, 416), fill=colour)
    draw.text((256, 256), word, "white", ImageFont.load_default(72), "mm")
    return image
