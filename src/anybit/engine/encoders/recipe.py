"""What a folder's sentence-transformers files say, in their oldest layout and their newest."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from anybit.checkpoint.config import read_json, read_json_list
from anybit.checkpoint.side_files import lists_modules
from anybit.engine.encoders.modules import STAGES, Function, Pooling, activation, read_pooling
from anybit.errors import CheckpointError, UnsupportedModelError
from anybit.store.sentence_models import is_cross_encoder

Task = Literal["feature-extraction", "sequence-classification", "text-generation"]
Kind = TypeVar("Kind")

# For each task: the transformer's output, and the module that must follow it.
_TASKS: Mapping[Task, tuple[str, str | None]] = {
    "feature-extraction": ("last_hidden_state", "Pooling"),
    "sequence-classification": ("logits", None),
    "text-generation": ("logits", "LogitScore"),
}
_MODULES = ("Transformer", "Pooling", "LogitScore", *STAGES)
_UNSUPPORTED = ("config_args", "config_kwargs", "query_expansion", "tokenizer_name_or_path")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a text becomes a vector or a score."""

    task: Task
    ranks: bool  # it scores pairs, and else it embeds
    window: int | None
    lower_case: bool
    chat_variables: Mapping[str, Any] | None  # if texts go through the chat template
    prompts: Mapping[str, str]
    default_prompt: str
    pooling: Pooling | None
    answers: tuple[int, ...]  # the token that says yes, and perhaps the one that says no
    stages: tuple[tuple[str, Path], ...]  # each one's kind and folder
    activation: Function | None  # of a score
    dimensions: int | None  # that the model cuts its vectors to


def read_recipe(folder: Path) -> Recipe:
    model = _File(folder / "config_sentence_transformers.json")
    transformer = _File(min(folder.glob("sentence_*_config.json"), default=folder / "absent"))
    modules = _read_modules(folder)
    ranks = model.get("model_type", str) == "CrossEncoder" or not modules
    task = _task(transformer, is_classifier=ranks and is_cross_encoder(folder))
    kinds, follower = [kind for kind, _ in modules], _TASKS[task][1]
    opening = ["Transformer", *filter(None, [follower])]
    if modules and (kinds[: len(opening)] != opening or {*kinds[len(opening) :]} - {*STAGES}):
        raise UnsupportedModelError(
            f"The engine runs {' and '.join(opening)}, and then any of {', '.join(STAGES)}. "
            f"{folder / 'modules.json'} has {', '.join(kinds)}."
        )
    ranks = ranks or follower != "Pooling"
    prompts = {name: str(text or "") for name, text in (model.get("prompts", dict) or {}).items()}
    if (default := model.get("default_prompt_name", str)) and default not in prompts:
        raise model.invalid("default_prompt_name", "the name of one of its prompts")
    tokenizer = transformer.get("processor_kwargs", dict) or transformer.get("tokenizer_args", dict)
    window = (tokenizer or {}).get("model_max_length")
    return Recipe(
        task=task,
        ranks=ranks,
        window=window if type(window) is int else transformer.count("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case", bool)),
        chat_variables=_chat_variables(transformer),
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        pooling=read_pooling(modules[1][1]) if follower == "Pooling" else None,
        answers=_answers(_File(modules[1][1] / "config.json")) if follower == "LogitScore" else (),
        stages=tuple(modules[len(opening) :]),
        activation=_score_activation(model, _File(folder / "config.json")) if ranks else None,
        dimensions=model.count("truncate_dim"),
    )


class _File:
    """A JSON object. A file that is absent has no settings."""

    def __init__(self, path: Path) -> None:
        self.path, self.values = path, read_json(path) if path.exists() else {}

    def get(self, key: str, kind: type[Kind]) -> Kind | None:
        value = self.values.get(key)
        if value is None or type(value) is kind:
            return value
        raise self.invalid(key, f"of type {kind.__name__}")

    def count(self, key: str, least: int = 1) -> int | None:
        if (value := self.get(key, int)) is not None and value < least:
            raise self.invalid(key, f"at least {least}")
        return value

    def invalid(self, key: str, need: str) -> CheckpointError:
        found = self.values.get(key)
        return CheckpointError(f"{key} in {self.path} must be {need}, not {found!r:.60}.")

    def refuse_if(self, key: str, unsupported: object) -> None:
        if unsupported:
            raise UnsupportedModelError(
                f"The engine does not support {key} = {self.values.get(key)!r:.200} in {self.path}."
            )


def _read_modules(folder: Path) -> list[tuple[str, Path]]:
    if not lists_modules(folder):
        return []
    modules = []
    for entry in read_json_list(folder / "modules.json"):
        name, path = str(entry.get("type")), entry["path"]
        kind = name.rpartition(".")[2]
        if not name.startswith("sentence_transformers.") or kind not in _MODULES:
            raise UnsupportedModelError(
                f"The engine lacks the module {name:.200}, which {folder / 'modules.json'} lists. "
                f"It has sentence-transformers' {', '.join(_MODULES)}."
            )
        is_inside = isinstance(path, str) and Path(path).name == path != ".."
        if not is_inside or (kind == "Transformer" and path):
            raise CheckpointError(
                f"{folder / 'modules.json'} puts {kind} in {path!r:.100}. The transformer must be "
                "in the model's folder, and each other module in a folder there."
            )
        modules.append((kind, folder / path))
    return modules


def _task(transformer: _File, is_classifier: bool) -> Task:
    usual = "sequence-classification" if is_classifier else "feature-extraction"
    stated = transformer.get("transformer_task", str) or usual
    transformer.refuse_if("transformer_task", stated not in _TASKS)
    task = next(each for each in _TASKS if each == stated)
    for key in _UNSUPPORTED:
        transformer.refuse_if(key, transformer.values.get(key))
    if modalities := transformer.get("modality_config", dict):
        call = modalities.get("message") or modalities.get("text")
        found = isinstance(call, dict) and (call.get("method"), call.get("method_output_name"))
        transformer.refuse_if("modality_config", found != ("forward", _TASKS[task][0]))
    return task


def _chat_variables(transformer: _File) -> dict[str, Any] | None:
    processing = dict(transformer.get("processing_kwargs", dict) or {})
    variables = processing.pop("chat_template", None) or {}
    is_unknown = processing.get("text") or processing.get("common")
    transformer.refuse_if("processing_kwargs", is_unknown or not isinstance(variables, dict))
    if "message" not in (transformer.get("modality_config", dict) or {}):
        return None
    return {"add_generation_prompt": False, **variables}


def _answers(score: _File) -> tuple[int, ...]:
    yes, no = (score.count(f"{each}_token_id", least=0) for each in ("true", "false"))
    if yes is None:
        raise score.invalid("true_token_id", "a token's id")
    return (yes,) if no is None else (yes, no)


def _score_activation(model: _File, config: _File) -> Function:
    """The library has kept it in three places over the years."""
    return activation(
        model.get("activation_fn", str)
        or (config.get("sentence_transformers", dict) or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function", str)
        or "torch.nn.Sigmoid"
    )
