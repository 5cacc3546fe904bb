"""Writes the folder that `save_pretrained` would, while holding one matrix at a time."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from anybit.checkpoint.card import write_card
from anybit.checkpoint.shards import StreamWriter, layout_of
from anybit.checkpoint.side_files import copy_adapter, copy_side_files
from anybit.checkpoint.staging import staged_folder
from anybit.checkpoint.summary import Summary, summarize
from anybit.formats import version_for
from anybit.formats.spec import Parts
from anybit.formats.state import to_state
from anybit.integrations.transformers.config import ConfigEntry
from anybit.integrations.transformers.quantizer import as_saved, keep_reversible_conversions
from anybit.quantization.config import QuantConfig
from anybit.quantization.plan import Target, weight_key
from anybit.quantization.rounding.format_grid import spec_of
from anybit.quantization.writer import CheckpointWriter


class FolderWriter(CheckpointWriter):
    model: Any
    output: Path
    summary: Summary  # once it has written

    def __init__(self, model: Any, source: Path, output: Path, force: bool) -> None:
        super().__init__(model, partial(as_saved, model))
        self.output, self._source, self._force = output, source, force

    def write(
        self, targets: Sequence[Target], fitted: Iterable[Parts], config: QuantConfig
    ) -> None:
        names = [weight_key(name) for target in targets for name in target.layers]
        keep_reversible_conversions(self.model, names)
        keys, others = self._saved_keys(targets), self._other_tensors(names)
        specs = [spec_of(target.grid, target.shape) for target in targets]
        layout = [layout_of({key: tensor}) for key, tensor in others.items()]
        for own, spec in zip(keys, specs, strict=True):
            layout += [layout_of(to_state(key, spec, spec.empty_parts("meta"))) for key in own]
        with staged_folder(self.output, self._force) as folder:
            files = StreamWriter(folder, layout)
            files.add(others)
            for own, spec, parts in zip(keys, specs, fitted, strict=True):
                for key in own:
                    files.add(to_state(key, spec, parts))
            files.finish()
            entry = ConfigEntry(
                **config.to_dict(),
                format_version=version_for(spec.format for spec in specs),
                quantized_tensors=sum(map(len, keys)),
            )
            self._write_settings(folder, entry)
            self.summary = summarize(folder)  # reads it all back, before it replaces anything

    def _saved_keys(self, targets: Sequence[Target]) -> list[list[str]]:
        """For each target. One that Transformers will tie again is stored once."""
        ties, indices = self.model.all_tied_weights_keys, {}
        for index, target in enumerate(targets):
            names = list(map(weight_key, target.layers))
            for name in [each for each in names if each not in ties] or names[:1]:
                indices[name] = torch.tensor(index, device="cpu")
        keys: list[list[str]] = [[] for _ in targets]
        for key, found in as_saved(self.model, indices).items():
            keys[int(found)].append(key)
        return keys

    def _other_tensors(self, taken: Iterable[str]) -> dict[str, Tensor]:
        left_out = {*taken, *(self.model._keys_to_ignore_on_save or ())}
        state = {key: each for key, each in self.model.state_dict().items() if key not in left_out}
        return as_saved(self.model, remove_tied_weights_from_state_dict(state, self.model))

    def _write_settings(self, folder: Path, entry: ConfigEntry) -> None:
        model, settings = self.model, self.model.config
        settings.quantization_config = entry
        settings.architectures, settings.dtype = [type(model).__name__], model.dtype
        settings.save_pretrained(folder)
        copy_side_files(self._source, folder)
        copy_adapter(self._source, folder)
        # Its own `save_pretrained` refuses what many models have: a temperature without sampling.
        if model.can_generate() and not (path := folder / "generation_config.json").exists():
            model.generation_config.to_json_file(path)
        write_card(folder, self._source)
