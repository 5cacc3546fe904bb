"""The models that requests may name, and what their configs say of them. All are on this machine
already, so no request starts a download or a quantization."""

import asyncio
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

from anybit.apps.open_model import OpenedModel, open_folder
from anybit.checkpoint.adapter import Adapter
from anybit.checkpoint.config import read_json
from anybit.checkpoint.tensors import weight_files
from anybit.engine.config import EngineConfig
from anybit.engine.encoders.recipe import read_recipe
from anybit.engine.text.files import read_templates
from anybit.errors import AnybitError, InputError, first_line, suggestion
from anybit.quantization.config import QuantConfig
from anybit.serve.errors import ApiError, log
from anybit.serve.settings import Settings
from anybit.store.hub import split_hub_name, split_revision, with_revision
from anybit.store.listing import CachedModel, cached_models
from anybit.store.sentence_models import is_encoder

Kind = Literal["chat", "completion", "embedding", "rerank"]
KINDS: tuple[Kind, ...] = get_args(Kind)
WRITERS: tuple[Kind, ...] = ("chat", "completion")

_PURPOSES = {
    "chat": "writes text",
    "completion": "writes text",
    "embedding": "embeds texts",
    "rerank": "ranks documents",
}


@dataclass(frozen=True, kw_only=True)
class Listing:
    name: str
    model: OpenedModel
    created: int
    size: int  # of its weights
    kind: Kind
    sees: bool
    context: int | None  # by its config, which memory may lower
    config: EngineConfig
    chatting_adapters: Collection[str] = field(default=(), compare=False)

    def adapter(self, name: str) -> str | None:
        """The one that a request with this `model` gets."""
        return None if name == self.name else name

    def kind_of(self, name: str) -> Kind:
        return "chat" if name in self.chatting_adapters else self.kind


class Catalog:
    def __init__(self, listings: Sequence[Listing]) -> None:
        self.only = listings[0] if len(listings) == 1 else None
        self.listings = _by_name(listings)  # and by their adapters' names

    async def refresh(self) -> None:
        """Models that were named stay as they are."""

    def listing(self, name: str) -> Listing:
        if name not in self.listings:
            known = ", ".join(map(repr, self.listings)) or "none"
            hint = suggestion(name[:200], self.listings) if len(self.listings) > 1 else ""
            message = f"There is no model {name[:100]!r}.{hint} This server has {known}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.listings[name]

    async def choose(self, asked: str | None, kinds: Collection[Kind]) -> str:
        if not (known := self.listings.get(asked or "")) or self._has_changed(known):
            await self.refresh()
        if asked and asked not in self.listings:  # as with hf.co/ before it
            usual = with_revision(*split_hub_name(asked[:1000]))
            asked = usual if usual in self.listings else asked
        suited = [name for name, each in self.listings.items() if each.kind in kinds]
        if asked and (listing := self.listing(asked)).kind in kinds:
            return asked
        if not asked and len({self.listings[name].name for name in suited}) == 1:
            return suited[0]
        problem = f"{asked} only {_PURPOSES[listing.kind]}." if asked else "Give a model."
        advice = f"Choose from {', '.join(map(repr, suited))}."
        if not suited:
            advice = f"This server has none that {_PURPOSES[next(iter(kinds))]}."
        raise ApiError(400, f"{problem} {advice}", "model")

    def _has_changed(self, listing: Listing) -> bool:
        return False


class CacheCatalog(Catalog):
    """All that the cache holds, which may change while the server runs."""

    def __init__(self, config: EngineConfig, settings: Settings) -> None:
        _refuse_what_needs_one_writer(config)
        self._config, self._settings = config, settings
        self._known: dict[tuple[str, Path, float], Listing | None] = {}
        self.only, self.listings = None, self._scan()
        if not self.listings:
            raise InputError("The cache holds no model. Name one, or get one with `anybit pull`.")

    async def refresh(self) -> None:
        self.listings = await asyncio.to_thread(self._scan)

    def _has_changed(self, listing: Listing) -> bool:
        """Whether it was removed, or made again."""
        try:
            return _created(listing.model.folder) != listing.created
        except OSError:
            return True

    def _scan(self) -> Mapping[str, Listing]:
        keys = [(name, each.folder, each.made_at) for name, each in _named_entries()]
        known = self._known
        self._known = found = {
            key: known[key] if key in known else self._read(*key[:2]) for key in keys
        }
        return _by_name([each for each in found.values() if each])

    def _read(self, name: str, folder: Path) -> Listing | None:
        try:
            return _listing(name, OpenedModel(folder), self._config, self._settings, is_alone=False)
        except (AnybitError, OSError, ValueError) as error:
            log.warning("%s is not served: %s", name, first_line(error))
            return None


def _named_entries() -> Iterator[tuple[str, CachedModel]]:
    """Of one model's entries, the plain name goes to the one that `anybit run` would use, or else
    to the oldest, so that a later one does not take it."""
    usual = QuantConfig().to_dict(), QuantConfig().for_encoder().to_dict()
    ready = [each for each in cached_models() if each.state == "ready"]
    taken = set()
    for entry in sorted(ready, key=lambda each: (each.settings not in usual, each.made_at)):
        plain = entry.source.name if isinstance(entry.source, Path) else entry.name
        names = plain, f"{plain}:{entry.format}", f"{plain}:{entry.format}-{entry.id}"
        taken.add(name := next((each for each in names if each not in taken), names[-1]))
        yield name, entry


def named_catalog(
    names: Sequence[str],
    open_named: Callable[[str], OpenedModel],
    config: EngineConfig,
    settings: Settings,
    alias: str | None = None,
) -> Catalog:
    """Downloads and quantizes what it must. `alias` is what requests call an only model."""
    names = list(dict.fromkeys(names))
    if len(names) > 1 and (alias or config.world_size > 1):
        raise InputError(f"{'--name' if alias else 'A split'} needs one model. Name only one.")
    public = [alias or public_name(each) for each in names]
    for name in public:
        if name in config.adapters:
            raise InputError(f"An adapter has the model's own name, {name!r}. Rename it.")
        if public.count(name) > 1:
            raise InputError(f"Two models would both be called {name!r}. Leave one out.")
    if config.draft_model:
        config = replace(config, draft_model=str(open_folder(config.draft_model)))
    listings = [
        _listing(name, open_named(each), config, settings, is_alone=len(names) == 1)
        for name, each in zip(public, names, strict=True)
    ]
    if len(names) > 1 and sum(each.kind in WRITERS for each in listings) != 1:
        _refuse_what_needs_one_writer(config)
    return Catalog(listings)


def public_name(model: str) -> str:
    """A Hub name, less its revision. Of a path only the end: the rest tells of this machine."""
    path = os.path.abspath(os.path.expanduser(model))
    return os.path.basename(path) if os.path.exists(path) else split_revision(model)[0]


def _refuse_what_needs_one_writer(config: EngineConfig) -> None:
    if config.adapters or config.draft_model or config.world_size > 1:
        raise InputError(
            "Adapters, a draft model and a split belong to one model. Name exactly one that "
            "writes text."
        )


def _created(folder: Path) -> int:
    return int((folder / "config.json").stat().st_mtime)


def _by_name(listings: Sequence[Listing]) -> Mapping[str, Listing]:
    return {name: each for each in listings for name in (each.name, *each.config.adapters)}


def _listing(
    name: str, model: OpenedModel, config: EngineConfig, settings: Settings, is_alone: bool
) -> Listing:
    """Among several, each takes only those parts of the config that can apply to it."""
    folder, stated = model.folder, read_json(model.folder / "config.json")
    text = stated["text_config"] if isinstance(stated.get("text_config"), dict) else stated
    context = text.get("max_position_embeddings") or text.get("n_positions")
    context = context if type(context) is int else None
    kind: Kind
    if is_encoder(folder):
        recipe = read_recipe(folder)
        kind, context = "rerank" if recipe.ranks else "embedding", recipe.window or context
        if not is_alone:
            config = EngineConfig(device=config.device, activations=config.activations)
    else:
        chats = settings.chat_template or any(
            map(read_templates, {folder, model.adapter or folder})
        )
        kind = "chat" if chats else "completion"
        if not is_alone and context:
            config = replace(
                config,
                max_seq_len=config.max_seq_len and min(config.max_seq_len, context),
                max_input_len=config.max_input_len and min(config.max_input_len, context),
            )
    return Listing(
        name=name,
        model=model,
        created=_created(folder),
        size=sum(each.stat().st_size for each in weight_files(folder)),
        kind=kind,
        sees=kind in WRITERS and "vision_config" in stated,
        context=config.max_seq_len or context,
        config=config,
        chatting_adapters=[
            name for name, own in config.adapters.items() if read_templates(Adapter(own).folder)
        ],
    )
