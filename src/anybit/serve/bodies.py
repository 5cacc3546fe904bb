"""Reads JSON bodies into pydantic's models, in bounded time and memory."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from anybit.serve.errors import ApiError, unsupported

# The parser holds the GIL, and makes up to 200 bytes of each value, so values are counted first.
_MOST_COMMAS = 2**20
_MOST_BRACKETS_AND_COLONS = 2**19

Item = TypeVar("Item")
# Listing an error for every item of a large body takes seconds and gigabytes.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]


def at_most(count: int) -> BeforeValidator:
    """Checks the length of a dict or a list before its entries."""

    def check(value: Any) -> Any:
        if isinstance(value, dict | list) and len(value) > count:
            raise PydanticCustomError(
                "too_long", "It may have at most {most} entries", {"most": count}
            )
        return value

    return BeforeValidator(check)


class Strict(BaseModel):
    """No value changes its type, null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Body(Strict):
    # Fields that would change the answer and that we lack, each with the value that changes
    # nothing. Where that is None, so do false, 0, an empty text and an empty list.
    UNSUPPORTED: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        fields = _json_object(data)
        for name, neutral in cls.UNSUPPORTED.items():
            value = fields.get(name)
            if value not in ((None, False, "", []) if neutral is None else (None, neutral)):
                raise unsupported(name)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest is the one that was meant.
            first = max(error.errors(include_url=False)[:50], key=lambda each: len(each["loc"]))
            place = [str(each) for each in first["loc"] if "[" not in str(each) and each != "str"]
            is_no_object = first["type"] in ("model_type", "dict_type")
            problem = "Input should be an object" if is_no_object else first["msg"]
            message = f"{'.'.join(place) or 'The body'}: {problem}."
            raise ApiError(400, message, next(iter(place), None)) from error


def _json_object(data: bytes | bytearray) -> dict[str, Any]:
    if data.count(b",") > _MOST_COMMAS or sum(map(data.count, b"[{:")) > _MOST_BRACKETS_AND_COLONS:
        raise ApiError(
            400,
            f"The body has too many values: over {_MOST_COMMAS:,} commas, or over "
            f"{_MOST_BRACKETS_AND_COLONS:,} opening brackets and colons. Shorten it.",
        )
    try:  # its parser refuses deep nesting and halves of surrogate pairs
        fields = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return fields
