"""The whole job of `anybit finetune`: from a model and a file to an adapter's folder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from anybit.checkpoint.staging import check_not_replaced, check_output, staged_folder
from anybit.checkpoint.tensors import weight_files
from anybit.engine.parallel.ranks import launched
from anybit.errors import InputError
from anybit.finetune.data import Sample, batches, hold_out, read_samples
from anybit.finetune.ranks import Ranks, joined_ranks
from anybit.finetune.settings import Training
from anybit.finetune.trainer import Trainer
from anybit.integrations.transformers.models import check_predicts_tokens, load_model, working_dtype
from anybit.integrations.transformers.tokenizer import load_tokenizer
from anybit.nn import Experts, Linear
from anybit.progress import progress
from anybit.quantization.workspace import Fingerprint, Workspace

_USUAL_LENGTH = 1024
_MOST_STEPS = 10**7
_MOST_RANK = 1024


@dataclass(frozen=True)
class Check:
    step: int
    held_out_loss: float


@dataclass(frozen=True)
class Outcome:
    folder: str
    steps: int
    sequences: int
    held_out_sequences: int
    trained_parameters: int
    checks: list[Check]


@dataclass(frozen=True)
class Job:
    model: str  # as the user named it
    data: Path
    held_out: Path | None
    output: Path
    force: bool
    training: Training


def finetune(job: Job, source: Path, quantized: Callable[[], Path]) -> Outcome | None:
    """`quantized` gives the base, once the data has passed. Only the first rank has an outcome."""
    check_output(job.output, job.force)
    check_not_replaced(job.output, source, job.data, job.held_out)
    if job.training.rank > _MOST_RANK:
        raise InputError(f"--rank is past the limit of {_MOST_RANK}. Lower it.")
    if job.training.fsdp and launched()[1] == 1:
        raise InputError("--fsdp shards over processes. Start several with torchrun.")
    seen, held_out = _read_data(job, source)
    training, folder = job.training, quantized()
    steps = training.steps or training.epochs * math.ceil(len(seen) / training.batch_size)
    if steps > _MOST_STEPS:
        raise InputError(
            f"That makes {steps:,} steps, past the limit of {_MOST_STEPS:,}. Lower it."
        )
    with joined_ranks() as ranks, Workspace() as workspace:
        if is_first := ranks.index == 0:
            workspace.open(_fingerprint(folder, training, seen, held_out))
        model = _with_adapter(folder, job, ranks)
        trainer = Trainer(model, training, steps, ranks)
        checks = _train(trainer, seen, held_out, workspace if is_first else None)
        if not is_first:
            return None
        with staged_folder(job.output, job.force) as staged:
            model.save_pretrained(staged, state_dict=trainer.trained, save_embedding_layers=False)
            (staged / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    size = sum(each.numel() for each in trainer.trained.values())
    return Outcome(str(job.output), steps, len(seen), len(held_out), size, checks)


def _read_data(job: Job, source: Path) -> tuple[list[Sample], list[Sample]]:
    config = check_predicts_tokens(source)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    length = job.training.max_length or min(_USUAL_LENGTH, context or _USUAL_LENGTH)
    if context and length > context:
        raise InputError(f"--max-length is past the model's context. Use {context} or less.")
    tokenizer = load_tokenizer(str(source), config)
    samples = read_samples(job.data, tokenizer, length)
    if job.held_out:
        return samples, read_samples(job.held_out, tokenizer, length)
    return hold_out(samples, job.data)


def _fingerprint(folder: Path, training: Training, *parts: Sequence[Sample]) -> Fingerprint:
    """The ranks are left out, so that a run can resume on more or fewer."""
    files = [(path, path.stat().st_mtime_ns) for path in map(Path.resolve, weight_files(folder))]
    fingerprint = Fingerprint("finetune", version("anybit"), files, replace(training, fsdp=False))
    fingerprint.add([[(each.ids, each.is_learned) for each in part] for part in parts])
    return fingerprint


def _with_adapter(folder: Path, job: Job, ranks: Ranks) -> Any:
    """On the text decoder's plain linear layers, but not on the head or routed experts."""
    training = job.training
    device = None if training.fsdp else ranks.device  # the whole of it may not fit there
    model = load_model(folder, working_dtype(ranks.device), device=device)
    if model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    routed = (each.modules() for each in model.modules() if isinstance(each, Experts))
    in_use = set(model.get_decoder().modules()).difference(*routed, [model.get_output_embeddings()])
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=training.rank,
        lora_alpha=training.alpha or 2 * training.rank,
        use_dora=training.dora,
        target_modules=[
            name
            for name, each in model.named_modules()
            if type(each) in (Linear, nn.Linear) and each in in_use
        ],
    )
    vars(model)["name_or_path"] = job.model  # PEFT records it, and a cache's path would mislead
    torch.manual_seed(training.seed)
    return get_peft_model(model, settings)


def _train(
    trainer: Trainer, seen: list[Sample], held_out: list[Sample], workspace: Workspace | None
) -> list[Check]:
    """Only the rank with the workspace keeps checkpoints and shows progress."""
    training, steps = trainer.training, trainer.steps
    marks = [*range(0, steps, training.check_every), steps]
    losses = torch.full((len(marks),), -1.0)  # at each mark that has been reached
    stored = workspace.load("training") if workspace else None
    trainer.restore(stored)
    trainer.ranks.copy_from_first([losses.copy_(stored["losses"]) if stored else losses])
    if losses[0] < 0:
        losses[0] = trainer.mean_loss(held_out)
    done = marks[int((losses >= 0).sum()) - 1]
    coming = islice(batches(seen, training.batch_size, training.seed), done, steps)
    with progress("Training", steps, done, is_shown=workspace is not None) as bar:
        for number, batch in enumerate(coming, done):
            loss = trainer.step(number, batch)
            if (number + 1) % training.check_every == 0 or number + 1 == steps:
                losses[marks.index(number + 1)] = trainer.mean_loss(held_out)
                if workspace:
                    workspace.store("training", trainer.state() | {"losses": losses})
            change = f"{losses[0]:.4f} to {losses[losses >= 0][-1]:.4f}"
            bar.set_postfix_str(f"loss {loss:.3f}, held out {change}", refresh=False)
            bar.update()
    return [Check(*each) for each in zip(marks, losses.tolist(), strict=True)]
