"""Small random embedding models and rerankers, in the files that sentence-transformers 2 wrote."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WINDOW = 40
TEXTS = ["a", "The cat sat", "", "one two three four five six seven", "Why? " * 8, "q [PAD] r"]
_SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
_PIECES = [*_SPECIAL, *string.ascii_letters, "?", ":", *(f"##{c}" for c in string.ascii_letters)]
_SIZES = {
    "distilbert": {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
    "t5": {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4},
}


def write_json(path, values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values))


def transformer(folder, kind="bert", head="Model", **settings):
    """Its biases and norms are random too, and its tokenizer tells the cases apart."""
    backend = Tokenizer(models.WordPiece({each: at for at, each in enumerate(_PIECES)}))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
    second = 1 if kind == "bert" else 0
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]",
        f"[CLS] $A [SEP] $B:{second} [SEP]:{second}",
        [("[CLS]", 2), ("[SEP]", 3)],
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    tokens = dict(zip(("unk_token", "pad_token", "cls_token", "sep_token"), _SPECIAL, strict=True))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=WINDOW, model_input_names=names, **tokens
    ).save_pretrained(folder)
    sizes = _SIZES.get(kind) or {
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "max_position_embeddings": 64,
    }  # fmt: skip
    usual = {"vocab_size": len(_PIECES), "pad_token_id": 1, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(kind, **sizes | usual | settings)
    torch.manual_seed(0)
    model = getattr(transformers, type(config).__name__.removesuffix("Config") + head)(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def add_modules(folder, pooling="mean_tokens", after=("Normalize",), **settings):
    kinds = ["Transformer", "Pooling", *after]
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64} | flags)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": WINDOW} | settings)
    return folder


def embedder(folder, kind="bert", **settings):
    transformer(folder, kind, **settings)
    return add_modules(folder)


def reranker(folder, kind="bert", **settings):
    transformer(folder, kind, "ForSequenceClassification", num_labels=1, **settings)
    return folder
