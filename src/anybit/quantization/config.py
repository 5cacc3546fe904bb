"""What to quantize, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

from anybit.errors import InputError, suggestion
from anybit.formats import Scheme, get_format

EFFORTS = ("fast",)
ACTIVATIONS = ("int8", "float")


@dataclass(frozen=True)
class QuantConfig:
    """Settings for `anybit.quantize` and for Transformers' `quantization_config=`.

    `embedding_format` covers embeddings and the output head. It defaults to int6, or to `format`
    where that is wider. `skip` lists patterns of layers to leave in float. `overrides` maps
    patterns to a format, or to a dict of `format`, `group_size` and `offsets`; the first match
    wins. A pattern is a glob over whole dotted pieces of a layer's name, such as "lm_head",
    "layers.0" or "*.mlp.*_proj".
    """

    quant_method: ClassVar[str] = "anybit"  # how Transformers finds our quantizer

    format: str = "any4"
    group_size: int | None = field(default=32, kw_only=True)
    offsets: bool = field(default=False, kw_only=True)
    effort: str = field(default="fast", kw_only=True)
    embedding_format: str | None = field(default=None, kw_only=True)
    activations: str = field(default="int8", kw_only=True)
    skip: Sequence[str] = field(default=(), kw_only=True)
    overrides: Mapping[str, str | Mapping[str, Any]] = field(
        default_factory=dict, kw_only=True, hash=False
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", self._scheme().format)
        self._scheme(is_embedding=True)
        if self.effort not in EFFORTS:
            raise InputError(f"This version's only effort is 'fast', not {self.effort!r}.")
        if self.activations not in ACTIVATIONS:
            raise InputError(f"activations must be 'int8' or 'float', not {self.activations!r}.")
        skip = (self.skip,) if isinstance(self.skip, str) else self.skip
        if not isinstance(skip, Sequence | set) or not all(isinstance(each, str) for each in skip):
            raise InputError(f"skip must be a list of patterns, not {self.skip!r}.")
        object.__setattr__(self, "skip", tuple(skip))
        if not isinstance(self.overrides, Mapping):
            raise InputError(f"overrides must map patterns to formats, not {self.overrides!r}.")
        overrides = {key: _checked_override(key, value) for key, value in self.overrides.items()}
        object.__setattr__(self, "overrides", overrides)
        for pattern in overrides:
            self._scheme(pattern=pattern)

    def _scheme(self, is_embedding: bool = False, pattern: str | None = None) -> Scheme:
        scheme = Scheme(self.format, self.group_size, self.offsets)
        if is_embedding:
            default = self.format if get_format(self.format).bits > 6 else "int6"
            scheme = _changed(scheme, {"format": self.embedding_format or default})
        if pattern is None:
            return scheme
        override = self.overrides[pattern]
        return _changed(scheme, {"format": override} if isinstance(override, str) else override)

    def to_dict(self) -> dict[str, Any]:
        """The settings in JSON's types: `QuantConfig(**config.to_dict()) == config`."""
        overrides = {key: _checked_override(key, value) for key, value in self.overrides.items()}
        settings = {each.name: getattr(self, each.name) for each in fields(self)}
        return settings | {"skip": list(self.skip), "overrides": overrides}


def _changed(scheme: Scheme, changes: Mapping[str, Any]) -> Scheme:
    """Offsets carry over only to a format that can have them."""
    offsets = scheme.offsets and get_format(changes.get("format", scheme.format)).table != "fixed"
    return replace(scheme, **{"offsets": offsets, **changes})


def _checked_override(pattern: object, override: object) -> str | dict[str, Any]:
    if not isinstance(pattern, str) or not isinstance(override, str | Mapping):
        raise InputError(f"The override {pattern!r} must map a pattern to a format or a dict.")
    if isinstance(override, str):
        return override
    known = [each.name for each in fields(Scheme)]
    for key in override:
        if key not in known:
            raise InputError(
                f"The override {pattern!r} sets {key!r}, but can set only {', '.join(known)}."
                + suggestion(str(key), known)
            )
    return dict(override)
