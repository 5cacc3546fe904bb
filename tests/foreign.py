"""Writes other libraries' checkpoints, and reads what anybit makes of them."""

import copy
import json
import shutil

import numpy as np
import torch
from oracle import decode
from safetensors.torch import load_file, save_file

from anybit.conversion.convert import convert


def write_folder(folder, tensors, entry, like=None):
    """With the config and the tokenizer of the folder `like`."""
    shutil.copytree(like, folder) if like else folder.mkdir()
    config = json.loads((like / "config.json").read_text()) if like else {}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": entry}))
    tensors = {key: each.contiguous() for key, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def imported(source):
    """The report, and each tensor's values, of a conversion into the folder `out` beside it."""
    report = convert(str(source), source.parent / "out", force=True)
    state = load_file(source.parent / "out/model.safetensors")
    weights = [key for key in state if key.endswith(("weight", "bias"))]
    return report, {
        key: decode(state, key) if f"{key}_spec" in state else state[key].double()
        for key in weights
    }


def words(codes, bits):
    """Each row as a little-endian stream of bits, in int32."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").view(np.int32))


def gptq_layer(name, weight, bits=4, group_size=32, desc_act=True):
    """Its tensors in the format gptq_v2, and the values that they stand for."""
    rows, cols = weight.shape
    group = torch.arange(cols) // group_size
    group = group[torch.randperm(cols)] if desc_act else group
    shape = rows, int(group.max()) + 1
    scales = (weight.abs().max() / 2**bits * (1 + torch.rand(shape))).half()
    zeros = 2 ** (bits - 1) + torch.randint(-1, 2, shape)
    codes = (weight / scales[:, group] + zeros[:, group]).round().clamp(0, 2**bits - 1).long()
    tensors = {
        f"{name}.qweight": words(codes, bits).T,
        f"{name}.qzeros": words(zeros.T, bits),
        f"{name}.scales": scales.T,
        f"{name}.g_idx": group.int(),
    }
    return tensors, (codes - zeros[:, group]) * scales[:, group].float()


def gptq_entry(bits=4, group_size=32, **more):
    entry = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False}
    return entry | {"checkpoint_format": "gptq_v2"} | more


def gptq_model(source, folder, **settings):
    """Quantizes a Llama's folder. Returns the new one, and Transformers' model of its values."""
    from transformers import AutoModelForCausalLM

    model, tensors = AutoModelForCausalLM.from_pretrained(source), {}
    for key, weight in load_file(source / "model.safetensors").items():
        if not key.endswith("proj.weight"):
            tensors[key] = weight
            continue
        own, values = gptq_layer(key.removesuffix(".weight"), weight, **settings)
        tensors |= own
        model.get_parameter(key).data = values
    return write_folder(folder, tensors, gptq_entry(), like=source), model


def write_gguf(path, architecture, values, tensors, **options):
    """With the gguf package. A tensor is an array of floats, or its bytes and their type."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in values.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key.format(architecture), value, kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_llama_cpp_writes(model, folder, architecture):
    """The package's table gives the names."""
    import gguf

    model.save_pretrained(folder)
    config, tensors, experts = model.config, {}, {}
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for key, tensor in sorted(load_file(folder / "model.safetensors").items()):
        if architecture == "llama" and (".q_proj" in key or ".k_proj" in key):
            halves = tensor.unflatten(
                0, (-1, 2, config.hidden_size // config.num_attention_heads // 2)
            )
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        if architecture.startswith("gemma") and key.endswith("norm.weight"):
            tensor = tensor + 1
        if ".experts." in key:
            _, _, layer, module, _, _, projection, _ = key.split(".")
            key = f"model.layers.{layer}.mlp.experts.{projection}.weight"
            if module != "mlp":
                key = f"layers.{layer}.feed_forward.experts.{projection}.weight"
            experts.setdefault(key, []).append(tensor)
            tensor = torch.stack(experts[key])
        tensors[names.get_name(key, (".weight", ".bias"))] = tensor.numpy()
    values = {
        "{}.block_count": config.num_hidden_layers,
        "{}.context_length": config.max_position_embeddings,
        "{}.embedding_length": config.hidden_size,
        "{}.feed_forward_length": config.intermediate_size,
        "{}.attention.head_count": config.num_attention_heads,
        "{}.attention.head_count_kv": config.num_key_value_heads,
        "{}.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    return values, tensors


GGUF_SETTINGS = {
    "{}.block_count": 1,
    "{}.context_length": 64,
    "{}.embedding_length": 64,
    "{}.feed_forward_length": 96,
    "{}.attention.head_count": 4,
    "{}.attention.layer_norm_rms_epsilon": 1e-6,
}


def compressed(weight, format, **arguments):
    """A layer that compressed-tensors packs: its tensors, its entry, and what it reads back."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, (rows, cols) = QuantizationArgs(**arguments), weight.shape
    height, width = args.block_structure or (1, args.group_size or cols)
    height = rows if args.strategy == "tensor" else height
    tiles = weight.view(rows // height, height, cols // width, width)
    ends, state = (tiles.amin((1, 3)), tiles.amax((1, 3))), {"weight": weight}
    if args.strategy == "tensor":
        ends = [each.view(1) for each in ends]
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    terms = calculate_qparams(*ends, args, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = terms
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=format)
    compressor = BaseCompressor.get_value_from_registry(format)
    state = compressor.compress(state, scheme)
    entry = {"quant_method": "compressed-tensors", "format": format}
    entry["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    tensors = {f"layer.{key}": each for key, each in state.items()}
    return tensors, entry, compressor.decompress(state, scheme)["weight"]


def bitsandbytes_layer(weight, kind="nf4", **options):
    """Its tensors, and what bitsandbytes reads back."""
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, quant_type=kind, **options)
    tensors = {f"layer.weight.{key}": each for key, each in state.as_dict(packed=True).items()}
    return tensors | {"layer.weight": packed}, bitsandbytes_values(packed, state)


def bitsandbytes_values(packed, state):
    """Read as one row: its AVX-512 kernel takes the wrong scales where blocks cross rows."""
    from bitsandbytes import functional

    flat = copy.copy(state)
    flat.shape = torch.Size([1, state.shape.numel()])
    return functional.dequantize_4bit(packed, flat).reshape(state.shape)
