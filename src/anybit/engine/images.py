"""What the engine asks of a model that sees. Transformers' processor and tower supply it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from anybit.engine.scheduling.sequence import Span
from anybit.engine.text.tokenizer import ImageChat


class Place(NamedTuple):
    """Where one image's tokens lie in a prompt."""

    start: int
    end: int
    digest: bytes


class EagerImages(Protocol):
    """A prompt's images, for Transformers' own module."""

    @property
    def places(self) -> Sequence[Place]: ...

    @property
    def reads_whole(self) -> bool:
        """Whether the prompt must be computed in one piece, and its cache suits no other."""

    def model_inputs(self, start: int = 0) -> dict[str, Any] | None:
        """Arguments of `generate` beside the ids, where its cache holds the first `start` tokens.
        None if the model cannot resume there. It runs the tower."""


@dataclass(frozen=True)
class ImagePrompt:
    """The native route takes `spans` and `positions`, and the eager one `images`."""

    ids: list[int]
    spans: Sequence[Span] = ()
    positions: list[list[int]] | None = None  # for each of three axes
    images: EagerImages | None = None

    def __len__(self) -> int:
        return len(self.ids)


class Vision(Protocol):
    def __call__(
        self, chat: ImageChat, images: Sequence[Any], check_length: Callable[[int], object]
    ) -> ImagePrompt:
        """`images` are PIL's. `check_length` gets the number of tokens before the tower runs.

        Raises UnsupportedModelError if only the eager route can show them to this model.
        """
