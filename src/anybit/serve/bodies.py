"""What requests may hold. Unknown fields are ignored; known ones that we lack are refused."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from anybit.checkpoint.text import without_bom
from anybit.engine.params import SamplingParams
from anybit.engine.text.messages import normalize_messages, normalize_tools
from anybit.errors import InputError
from anybit.serve.errors import ApiError
from anybit.serve.settings import MAX_BIASES, MAX_CHOICES, MAX_TOOLS, MAX_TOP_LOGPROBS

_UNSUPPORTED = ("audio", "function_call", "functions", "suffix", "web_search_options")
_AS_IN_THE_ENGINE = (
    *("temperature", "top_p", "min_p", "seed", "n", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)

Item = TypeVar("Item")
# Listing an error for every item of a large body takes seconds and gigabytes.
Items = Annotated[list[Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]


def _at_most(count: int) -> BeforeValidator:
    """For a dict, whose own limit is checked only after all its entries."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > count:
            raise PydanticCustomError(
                "too_long", "It may have at most {most} entries", {"most": count}
            )
        return value

    return BeforeValidator(check)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class _StreamOptions(_Strict):
    include_usage: bool = False


class _NamedSchema(_Strict):
    definition: dict[str, Any] = Field(default={}, alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class Body(_Strict):
    model: str
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[TokenId, Bias], _at_most(MAX_BIASES)] = {}
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: str | Items[str] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:  # its parser refuses deep nesting and halves of surrogate pairs
            fields = from_json(without_bom(data.decode()), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.")
        for name in filter(fields.get, _UNSUPPORTED):
            raise ApiError(
                400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest is the one that was meant.
            first = max(error.errors(include_url=False)[:50], key=lambda each: len(each["loc"]))
            place = [str(each) for each in first["loc"] if "[" not in str(each) and each != "str"]
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise ApiError(400, f"{'.'.join(place)}: {problem}.", place[0]) from error

    @property
    def json_schema(self) -> dict[str, Any] | None:
        asked = self.response_format
        if asked.type != "json_schema":
            return {"type": "object"} if asked.type == "json_object" else None
        if asked.json_schema is None:
            raise ApiError(400, "response_format needs json_schema.schema.", "response_format")
        return asked.json_schema.definition

    def sampling(
        self,
        max_tokens: int,
        logprobs: int | None,
        schema: dict[str, Any] | None,
        adapter: str | None,
    ) -> SamplingParams:
        return SamplingParams(
            **{name: getattr(self, name) for name in _AS_IN_THE_ENGINE},
            top_k=0 if self.top_k == -1 else self.top_k,  # as other servers write "no limit"
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=self.stop or (),
            max_tokens=max_tokens,
            logprobs=logprobs,
            json_schema=schema,
            adapter=adapter,
        )


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Count | None = None

    def prompts(self) -> list[Any]:
        is_many = isinstance(self.prompt, list) and any(
            isinstance(each, str | list) for each in self.prompt[:1]
        )
        prompts = list(self.prompt) if is_many else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"Prompts times n must be at most {MAX_CHOICES}.", "n")
        if self.best_of not in (None, 1, self.n):
            raise ApiError(
                400, "best_of is not supported. Use n.", "best_of", "unsupported_parameter"
            )
        if self.echo and self.logprobs is not None:
            raise ApiError(
                400,
                "A prompt's logprobs are not supported. Drop echo or logprobs.",
                "echo",
                "unsupported_parameter",
            )
        return prompts


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Call(_Strict):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(_Strict):
    id: str | None = None
    function: _Call


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[_TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_ToolCall] = []
    function_call: _Call | None = None
    tool_call_id: str | None = None


class Function(_Strict):
    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(default=False, exclude=True)  # which no prompt shows


class _Tool(_Strict):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[Items[_Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Annotated[dict[Literal["enable_thinking"], bool], _at_most(16)] = {}
    modalities: Items[Literal["text"]] = []

    def conversation(self) -> list[dict[str, Any]]:
        """The messages, as training would read them."""
        try:
            return normalize_messages(self.messages)
        except InputError as error:
            raise ApiError(400, str(error), "messages") from error

    def offered_tools(self) -> list[dict[str, Any]] | None:
        return normalize_tools([each.model_dump() for each in self.tools])

    def required_functions(self) -> list[Function]:
        """Those of which the answer must call one. Empty where it need not."""
        choice, functions = self.tool_choice, [each.function for each in self.tools]
        if choice in ("none", "auto"):
            return []
        if isinstance(choice, _Tool):
            functions = [each for each in functions if each.name == choice.function.name]
        if not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
        for each in functions:
            if (each.parameters or {}).get("type", "object") != "object":
                raise ApiError(
                    400, f"The parameters of {each.name} must have the type object.", "tools"
                )
        return functions
