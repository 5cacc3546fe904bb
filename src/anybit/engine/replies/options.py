"""What a chat may ask for, beside its messages and its sampling."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from anybit.engine.decoding.schema import Output, Schema, limited_schema, property_count
from anybit.errors import InputError, OptionError, suggestion

MAX_TOOLS = 512
MAX_TOOL_PROPERTIES = 20_000  # of all tools together
MAX_NAME_LETTERS = 256
NAME_LETTERS = "[A-Za-z0-9_.-]"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# A template is code, and the others are options of their own or arguments on the way to it.
_RESERVED = {
    *("chat_template", "messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("continue_last", "rewrite", "prompt", "opens_paths", "self"),
}


@dataclass(frozen=True)
class Tool:
    """The schema of a strict one is enforced whole, or refused."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = field(default=None, hash=False)
    strict: bool = False

    def __post_init__(self) -> None:
        pattern = f"{NAME_LETTERS}{{1,{MAX_NAME_LETTERS}}}"
        if not isinstance(self.name, str) or not re.fullmatch(pattern, self.name):
            raise OptionError(
                f"A tool's name must be 1 to {MAX_NAME_LETTERS} letters, digits, dots, dashes and "
                f"underscores, not {self.name!r:.80}.",
                "tools",
            )
        if not isinstance(self.description, str | None):
            raise OptionError(f"The description of {self.name} must be a text.", "tools")
        if not isinstance(self.parameters, Mapping | None):
            raise OptionError(f"The parameters of {self.name} must be a JSON schema.", "tools")
        try:
            if self.parameters is not None:
                object.__setattr__(self, "parameters", limited_schema(self.parameters))
        except InputError as error:
            raise OptionError(f"Tool {self.name}: {error}", "tools") from error

    @property
    def schema(self) -> Schema:
        """Of its arguments."""
        schema = self.parameters or {"additionalProperties": False}
        return {**schema, "type": schema.get("type") or "object"}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """docs/tools.md describes them. The model sees all `tools`, and may call `allowed_tools`."""

    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Collection[str] | None = None
    parallel_calls: bool = True
    output: Output | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # in tokens
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise OptionError(
                f"There are {len(self.tools):,} tools, and the limit is {MAX_TOOLS}.", "tools"
            )
        count = property_count([each.parameters for each in self.tools])
        if count > MAX_TOOL_PROPERTIES:
            raise OptionError(
                f"The tools have {count:,} properties, and the limit is {MAX_TOOL_PROPERTIES:,}.",
                "tools",
            )
        if self.tool_choice not in ("auto", "none", "required"):
            raise OptionError("tool_choice must be auto, none or required.", "tool_choice")
        names = {each.name for each in self.tools}
        for name in self.allowed_tools or ():
            if name not in names:
                raise OptionError(
                    f"tool_choice asks for {name!r:.80}, which is not in tools."
                    + suggestion(name[:80], names),
                    "tool_choice",
                )
        if self.tool_choice == "required" and not self.callable_tools:
            raise OptionError("tool_choice asks for a tool that is not in tools.", "tool_choice")
        if self.reasoning_effort not in (None, *EFFORTS):
            raise OptionError(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, not "
                f"{self.reasoning_effort!r:.40}.",
                "reasoning_effort",
            )
        budget = self.reasoning_budget
        if budget is not None and (type(budget) is not int or budget < 0):
            raise OptionError(
                f"A budget for reasoning is a number of tokens from 0 up, not {budget!r:.40}.",
                "reasoning_budget",
            )
        for name in sorted(_RESERVED & self.template_variables.keys()):
            raise OptionError(
                f"{name} cannot be set as a variable of the chat template.", "template_variables"
            )

    @property
    def callable_tools(self) -> list[Tool]:
        allowed = None if self.allowed_tools is None else set(self.allowed_tools)
        offered = () if self.tool_choice == "none" else self.tools
        return [each for each in offered if allowed is None or each.name in allowed]
