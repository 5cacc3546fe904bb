"""Finds the GGUF file that a name such as owner/model:Q4_K_M stands for."""

import re
from collections.abc import Iterable
from dataclasses import replace

from anybit.errors import CheckpointError
from anybit.store.hub import HubModel, hub_model, split_names
from anybit.store.records import entry_folders, read_record

_TYPE = r"(?:UD-)?(?:[IT]?Q[0-9]\w*|B?F(?:P)?(?:16|32)|[A-Z]{2}FP4\w*)"
_PART = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)")
_MOST_SHOWN = 30


def tag_of(file: str) -> str | None:
    """The type that the file's name, or else its folder's, ends with."""
    found = _words(_TYPE, file)
    return found[-1].upper() if found else None


def has_tag(file: str, tag: str) -> bool:
    """A vision tower's file has the model's name and a type too, and is no model."""
    return bool(_words(re.escape(tag), file)) and "mmproj" not in file.lower()


def cached_file(model: HubModel) -> HubModel | None:
    """If entries of the cache show which file it is. Without the network."""
    sources = (each.source for each in map(read_record, entry_folders()) if each)
    found = {
        each
        for each in sources
        if isinstance(each, HubModel)
        and (each.repository, each.revision) == (model.repository, model.revision)
        and tag_of(each.gguf or "") == model.tag
    }
    return found.pop() if len(found) == 1 else None


def choose_file(model: HubModel, files: Iterable[str]) -> HubModel:
    """Among those of its repository."""
    tag, repository = model.tag or "", model.repository
    firsts = {split_names(each)[0] for each in files if hub_model(f"{repository}/{each}")}
    found = {each for each in firsts if has_tag(each, tag)}
    found = {each for each in found if tag_of(each) == tag} or found
    # Some repositories hold a model both whole and in parts.
    found -= {each for each in found if _PART.search(each) and _PART.sub("", each) in found}
    if len(found) == 1:
        return replace(model, gguf=found.pop(), tag=None)
    if found:
        names = ", ".join(f"{repository}/{each}" for each in sorted(found)[:_MOST_SHOWN])
        raise CheckpointError(f"{model.name} could be several files. Name one: {names}.")
    if not firsts:
        raise CheckpointError(f"{repository} has no GGUF file. Drop :{tag} from the name.")
    known = sorted({tag_of(each) or each for each in firsts if "mmproj" not in each.lower()})
    raise CheckpointError(
        f"{repository} has no GGUF file of {tag}. It has {', '.join(known[:_MOST_SHOWN])}."
    )


def _words(pattern: str, file: str) -> list[str]:
    """An underscore ends no word, or Q4_K would be found in Q4_K_M."""
    return re.findall(rf"(?<![a-z0-9]){pattern}(?=[-./])", file, re.IGNORECASE)
