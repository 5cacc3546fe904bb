"""`anybit convert --to gguf`: a model's floats, or its codes in the types that hold them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from gguf.constants import GGMLQuantizationType
from gguf.quants import IQ4_NL
from torch import Tensor

from anybit.checkpoint.adapter import holds_adapter
from anybit.checkpoint.config import quantization_entry
from anybit.checkpoint.staging import check_output_file, scratch_beside
from anybit.conversion.convert import Change, Conversion, convert
from anybit.conversion.exporters.floats import DTYPES
from anybit.conversion.importers.gguf.blocks import FLOAT_TYPES, read_values
from anybit.conversion.matrices import Stored
from anybit.errors import InputError
from anybit.formats import BLOCK
from anybit.formats.codes import pack_codes, unpack_codes
from anybit.formats.state import from_state
from anybit.integrations.exports.export import Exported
from anybit.integrations.exports.gguf.file import describe, shares, staged_gguf
from anybit.integrations.exports.gguf.layout import Layout
from anybit.integrations.exports.gguf.modelfile import write_modelfile
from anybit.integrations.exports.gguf.named import check_named, named_layout
from anybit.integrations.exports.gguf.quantized import float_type
from anybit.integrations.exports.run import adapter_refusal, report_tower
from anybit.integrations.transformers.models import load_config, load_model
from anybit.integrations.transformers.quantize import load_unfitted, whole_model
from anybit.nn.experts import separate_experts
from anybit.progress import progress
from anybit.quantization.config import QuantConfig
from anybit.tensor import QuantizedTensor

_MOST_ERROR = 2e-3  # a scale that fp16 holds to its usual precision adds less


def convert_to_gguf(
    model: str, output: Path, dtype: str | None = None, force: bool = False
) -> Conversion:
    """`dtype` is for the matrices that are not packed."""
    if dtype not in (None, *DTYPES):
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    check_output_file(output, force)
    resolved = whole_model(model, output)
    if resolved.kind == "gguf":
        raise InputError(f"{model} is already a GGUF file. To shrink it, use `anybit quantize`.")
    check_named(resolved.path)
    if holds_adapter(folder := resolved.fetch()):
        raise adapter_refusal(model, "gguf")
    method: str = resolved.kind
    with scratch_beside(output) as scratch:
        if method == "foreign":
            imported = convert(model, folder := scratch / "imported")
            method = imported.source
            for each in imported.changes:
                if not each.codes_kept and each.target not in DTYPES:
                    raise _refusal(each.source)
        with separate_experts(loaded := _load(folder)):  # those that were left in float
            written, changes = _write(loaded, folder, output, force, dtype)
    return Conversion(str(output), method, "gguf", written.file_bytes, changes)


def write_floats(folder: Path, output: Path, force: bool) -> Exported:
    return _write(_load(folder), folder, output, force, None)[0]


def _load(folder: Path) -> Any:
    """In fp32, since a 16-bit model may keep its vectors wider. Float matrices stay on disk."""
    if quantization_entry(folder):
        return load_model(folder)
    return load_unfitted(folder, QuantConfig(), dtype=torch.float32)


def _write(
    model: Any, folder: Path, output: Path, force: bool, dtype: str | None
) -> tuple[Exported, list[Change]]:
    on_disk = {each.key: each for each in model.hf_quantizer.targets}
    report_tower(model)
    layout = named_layout(model, folder, output.stem)
    floats = float_type(getattr(torch, dtype) if dtype else load_config(folder).dtype)
    types: dict[str, str] = {}
    for key in layout.moves:
        for name in layout.slots_of(key):
            kind = layout.slots[name].type or _type_for(model, key, layout) or floats
            if types.setdefault(name, kind) != kind:
                raise _refusal(f"both {kind} and {types[name]} in the experts of {name}")
    types |= {name: each.type for name, each in layout.slots.items() if each.type}
    packed = [each for each in shares(layout, types) if each.format not in FLOAT_TYPES]
    label = max(packed, key=lambda each: each.weights).format if packed else floats
    outcomes: dict[tuple[str, str], list[tuple[int, float]]] = defaultdict(list)
    bar = progress("Converting", len(layout.moves))
    with bar, staged_gguf(output, force, layout, types, label) as file:
        for key, moves in layout.moves.items():
            kind, stored = types[moves[0].slot], _stored(model, key)
            if stored and kind not in FLOAT_TYPES:
                blocks, error = _blocks(stored, kind, layout.columns.get(key))
                file.put_blocks(key, blocks)
                outcomes[stored.label, kind].append((torch.Size(stored.shape).numel(), error))
            else:
                weight = on_disk[key].matrix() if key in on_disk else model.get_parameter(key)
                file.put_floats(key, stored.values(slice(None)) if stored else weight)
            bar.update()
    write_modelfile(output, folder)
    changes = [
        Change(*kinds, True, len(own), sum(count for count, _ in own), max(e for _, e in own))
        for kinds, own in sorted(outcomes.items())
    ]
    return describe(output, layout, types, label), changes


def _refusal(what: str) -> InputError:
    return InputError(
        f"No type of GGUF holds {what} exactly, and rounding it again would lose twice. "
        "Use `anybit quantize FLOAT_MODEL --to gguf`, or for a tuning `anybit merge --to gguf`."
    )


def _stored(model: Any, key: str) -> Stored | None:
    if not isinstance(model.get_parameter(key), QuantizedTensor):
        return None
    spec, parts = from_state("weight", model.get_submodule(key.rpartition(".")[0]).state_dict())
    return Stored(key=key, label=spec.label, spec=spec, parts=parts)


def _type_for(model: Any, key: str, layout: Layout) -> str | None:
    """None for a matrix of floats."""
    if (stored := _stored(model, key)) is None:
        return None
    spec, kind, order = stored.spec, stored.spec.kind, layout.columns.get(key)
    if spec.rank:
        raise _refusal(f"the merged adapter's term in {key}")
    if spec.cols % BLOCK:
        raise _refusal(f"rows of {spec.cols} weights, as {key} has,")
    groups = None if order is None else order.view(-1, BLOCK) // BLOCK
    if spec.permuted or (groups is not None and (groups != groups[:, :1]).any()):
        raise _refusal(f"the order of the columns of {key}")
    if kind.table == "even" and kind.bits <= 5:
        return f"Q{max(4, kind.bits)}_{int(spec.offsets)}"
    if kind.table == "even" and not spec.offsets:
        return "Q8_0"
    is_theirs = kind.table == "fixed" and stored.parts["table"].tolist() == list(IQ4_NL.kvalues)
    if not is_theirs or spec.offsets:
        raise _refusal(f"{spec.label}, the format of {key},")
    return "IQ4_NL"


def _blocks(stored: Stored, kind: str, order: Tensor | None) -> tuple[Tensor, float]:
    """[rows, bytes of a row], and the error that its scales in fp16 add."""
    (count, cols), spec, parts = stored.shape, stored.spec, stored.parts
    groups = torch.arange(0, cols, BLOCK) // (spec.group_size or cols)
    bits, pieces = int(kind.removeprefix("I")[1]), []
    for rows in stored.row_chunks():
        codes = unpack_codes(parts["codes"][rows], spec.kind.bits).unflatten(1, (-1, BLOCK))
        centre = 2 ** (spec.kind.bits - 1)
        scales = (parts["scales"][rows].float() * parts["row_scales"][rows, None])[:, groups]
        terms = [scales]
        if spec.offsets:  # what code 0 stands for
            values = stored.values(rows).unflatten(1, (-1, BLOCK))
            terms.append((values - codes * scales[..., None]).mean(2))
        else:
            codes = codes - centre + (0 if bits == 8 else 2 ** (bits - 1))  # bytes wrap around
        fields = [torch.stack(terms, 2).half().view(torch.uint8)]
        if bits == 5:
            fields.append(pack_codes((codes >> 4).flatten(1), 1))
        low, high = (codes & 15).chunk(2, 2)
        pieces.append(torch.cat([*fields, codes if bits == 8 else low | high << 4], 2))
    blocks, number = torch.cat(pieces), GGMLQuantizationType[kind]
    error = stored.distance(lambda rows: read_values(number, blocks[rows].flatten(1)))
    if not error <= _MOST_ERROR:
        raise _refusal(f"the scales of {stored.key}")
    if order is not None:
        blocks = blocks[:, order[::BLOCK] // BLOCK]
    return blocks.view(count, -1), error
