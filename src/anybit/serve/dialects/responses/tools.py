"""A model knows only functions, so the client's other tools are turned into those."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from anybit.engine.replies.options import MAX_TOOLS, Tool
from anybit.serve.bodies import Items, Strict, at_most
from anybit.serve.dialects.agents import check_built_in_tools
from anybit.serve.errors import ApiError

SEARCH = "tool_search"  # with which a client finds more of its own tools


class _InputFormat(Strict):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ToolEntry(Strict):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: Annotated[Items["ToolEntry"], at_most(MAX_TOOLS)] | None = None  # of a namespace
    execution: str | None = None

    @property
    def is_clients(self) -> bool:
        """As opposed to one that a server would run."""
        is_search = (self.type, self.execution) == (SEARCH, "client")
        return is_search or self.type in ("function", "custom", "namespace")

    def as_function(self, name: str, introduction: str | None) -> Tool:
        notes, parameters, is_strict = (
            [introduction, self.description],
            self.parameters,
            self.strict,
        )
        if self.type == "custom":
            text = {"type": "string"}
            notes.append("Put its raw text in the argument `input`.")
            if self.format and self.format.syntax == "regex":
                text["pattern"], is_strict = f"^(?:{self.format.definition})$", True
            elif self.format and self.format.definition:
                notes.append(f"The text must follow this Lark grammar:\n{self.format.definition}")
            parameters = {
                "type": "object",
                "properties": {"input": text},
                "required": ["input"],
                "additionalProperties": False,
            }
        return Tool(name, "\n".join(filter(None, notes)) or None, parameters, bool(is_strict))


ToolEntries = Annotated[Items[ToolEntry], at_most(MAX_TOOLS)]


class _Named(Strict):
    type: str
    name: str = ""
    namespace: str | None = None


class ToolChoice(_Named):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[_Named], at_most(MAX_TOOLS)] = Field(default=[])


class Origin(NamedTuple):
    """A function, as the client knows it."""

    name: str
    namespace: str | None
    kind: str  # its tool's type


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != "functions" else name


def custom_input(arguments: dict[str, Any]) -> str:
    """A model may have given its one argument another name."""
    texts = [arguments["input"]] if "input" in arguments else list(arguments.values())
    is_text = len(texts) == 1 and isinstance(texts[0], str)
    return texts[0] if is_text else json.dumps(arguments, ensure_ascii=False)


class Toolbox:
    """Of two tools with one name, the later holds."""

    def __init__(self, entries: Sequence[ToolEntry]) -> None:
        self.origins: dict[str, Origin] = {}
        self._functions: dict[str, Tool] = {}
        built_in = []
        for entry in entries:
            is_group = entry.type == "namespace"
            namespace, introduction = (entry.name, entry.description) if is_group else (None, None)
            for member in (entry.tools or ()) if is_group else (entry,):
                if member.is_clients and member.type != "namespace":
                    self._add(member, namespace, introduction)
                    introduction = None
                else:
                    built_in.append(member.type)
        check_built_in_tools(built_in, bool(self._functions))

    def options(self, choice: str | ToolChoice, is_parallel: bool) -> dict[str, Any]:
        """For ChatOptions."""
        options = {"tools": list(self._functions.values()), "parallel_calls": is_parallel}
        if isinstance(choice, str):
            return options | {"tool_choice": choice}
        if choice.type == "allowed_tools":
            names = [self._chosen(each) for each in choice.tools]
            return options | {"tool_choice": choice.mode, "allowed_tools": names}
        forced = {"tool_choice": "required", "allowed_tools": [self._chosen(choice)]}
        return options | forced | {"parallel_calls": False}

    def _add(self, entry: ToolEntry, namespace: str | None, introduction: str | None) -> None:
        origin = Origin(SEARCH if entry.type == SEARCH else entry.name, namespace, entry.type)
        name = function_name(origin.name, namespace)
        if not origin.name:
            message = "A tool has no name. Here it goes beside its type, not under 'function'."
            raise ApiError(400, message, "tools")
        if self.origins.setdefault(name, origin) != origin:
            raise ApiError(400, f"Two tools would be called {name[:80]!r}. Rename one.", "tools")
        if len(self.origins) > MAX_TOOLS:
            raise ApiError(400, f"There are over {MAX_TOOLS} tools, which is the limit.", "tools")
        self._functions[name] = entry.as_function(name, introduction)

    def _chosen(self, named: _Named) -> str:
        if named.type not in ("function", "custom"):
            message = f"This server has no built-in tool {named.type[:60]!r} to choose."
            raise ApiError(400, message, "tool_choice")
        return function_name(named.name, named.namespace)
