"""How each family of models marks its reasoning and writes its calls to tools."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from types import MappingProxyType
from typing import Any, Literal

from anybit.engine.decoding.schema_rules import MARKER

BARE_KEY = r"[A-Za-z0-9_$@.-]+"
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"  # Harmony's


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    cut: str  # ends it when its budget is spent


@dataclass(frozen=True)
class Tags:
    """Around each argument. A string goes between them as it is, and any other value as JSON."""

    before_key: str
    after_key: str
    after_value: str


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """Calls are `opening`, then each call with `separator` between, then `ending`.

    A call is `before_name`, the name, `after_name`, the arguments and `after_arguments`.
    """

    sign: str  # a pattern that is found only where this family's template has written a call
    # "object": a JSON object has both the name and the arguments. "named": the name comes first.
    shape: Literal["object", "named", "mistral", "harmony"]
    opening: str = ""
    before_name: str
    after_name: str = ""
    after_arguments: str = ""
    separator: str = ""
    ending: str = ""
    tags: Tags | None = None
    quote: str = ""  # around strings, where keys have none
    # What begins calls, and how much of `opening` and `before_name` it stands for.
    openers: Mapping[str, str] = field(hash=False)
    bare_openers: Mapping[str, str] = field(default_factory=dict, hash=False)  # at the start only
    ends_reasoning: str = ""  # an opener with which its models call without closing their reasoning
    other_markers: str = ""
    end_tokens: tuple[str, ...] = ()  # after calls; a generation_config.json may lack them

    @property
    def markers(self) -> set[str]:
        """Those that must stay in the text, if they are special tokens."""
        parts = [self.opening, self.before_name, self.after_name, self.after_arguments, self.ending]
        parts += [self.quote, self.other_markers, *self.openers, *astuple(self.tags or _NO_TAGS)]
        return set(MARKER.findall(" ".join(parts)))

    def written(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """As the model would write these calls."""
        calls = [
            f"{self.before_name}{each['name']}{self.after_name}"
            f"{self._arguments(each['arguments'])}{self.after_arguments}"
            for each in functions
        ]
        return self.opening + self.separator.join(calls) + self.ending

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not (tags := self.tags):
            return self._value(arguments)
        return "".join(
            f"{tags.before_key}{key}{tags.after_key}"
            f"{each if isinstance(each, str) else self._value(each)}{tags.after_value}\n"
            for key, each in arguments.items()
        )

    def _value(self, value: Any) -> str:
        if not self.quote or not isinstance(value, str | list | dict):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if isinstance(value, list):
            return f"[{','.join(map(self._value, value))}]"
        return f"{{{','.join(f'{key}:{self._value(each)}' for key, each in value.items())}}}"


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name.replace(' ', chr(0x2581))}\uff5c>"


_NO_TAGS = Tags("", "", "")
_CALLS, _CALL, _SEPARATOR = map(_deepseek, ("calls begin", "call begin", "sep"))
_DEEPSEEK: dict[str, Any] = {
    "shape": "named",
    "opening": _CALLS,
    "ending": _deepseek("calls end"),
    "openers": {_CALLS: _CALLS, _CALL: _CALLS + _CALL},
}
_MISTRAL: dict[str, Any] = {
    "shape": "mistral",
    "openers": {"[TOOL_CALLS]": "[TOOL_CALLS]"},
    "ends_reasoning": "[TOOL_CALLS]",
    "other_markers": "[ARGS][CALL_ID]",
}
_IN_A_LIST: dict[str, Any] = {
    "before_name": '{"name": "',
    "after_name": '", "arguments": ',
    "after_arguments": "}",
    "separator": ", ",
}

SYNTAXES: Mapping[str, Syntax] = MappingProxyType(
    {
        "qwen-xml": Syntax(
            sign=r"<tool_call>\s*<function=",
            shape="named",
            before_name="<tool_call>\n<function=",
            after_name=">\n",
            after_arguments="</function>\n</tool_call>",
            separator="\n",
            tags=Tags("<parameter=", ">\n", "\n</parameter>"),
            openers={"<tool_call>": "<tool_call>", "<function=": "<tool_call>\n<function="},
            ends_reasoning="<tool_call>",
        ),
        "glm": Syntax(
            sign=r"<tool_call>[\w-]+\s*<arg_key>",
            shape="named",
            before_name="<tool_call>",
            after_name="\n",
            after_arguments="</tool_call>",
            separator="\n",
            tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
            openers={"<tool_call>": "<tool_call>"},
            end_tokens=("<|observation|>",),
        ),
        "hermes": Syntax(
            sign=r"""<tool_call>\s*\{\s*["']""",
            shape="object",
            before_name='<tool_call>\n{"name": "',
            after_name='", "arguments": ',
            after_arguments="}\n</tool_call>",
            separator="\n",
            openers={"<tool_call>": "<tool_call>"},
        ),
        "gemma4": Syntax(
            sign=r"<\|tool_call>call:",
            shape="named",
            before_name="<|tool_call>call:",
            after_arguments="<tool_call|>",
            quote='<|"|>',
            openers={"<|tool_call>": "<|tool_call>"},
            ends_reasoning="<|tool_call>",
            end_tokens=("<|tool_response>", "<turn|>"),
        ),
        "harmony": Syntax(
            sign=r"to=functions\.[^\n]{1,80}<\|message\|>",
            shape="harmony",
            before_name=f"{CHANNEL}commentary to=functions.",
            after_name=f" <|constrain|>json{MESSAGE}",
            openers={"to=functions.": f"{CHANNEL}commentary to=functions."},
            other_markers=START + END,
            end_tokens=("<|call|>", "<|return|>"),
        ),
        "mistral": Syntax(
            sign=r"\[TOOL_CALLS\]\s*\[",
            opening="[TOOL_CALLS] [",
            ending="]",
            **_IN_A_LIST,
            **_MISTRAL,
        ),
        "mistral-args": Syntax(
            sign=r"\[TOOL_CALLS\]\w", before_name="[TOOL_CALLS]", after_name="[ARGS]", **_MISTRAL
        ),
        "llama3": Syntax(
            sign=r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "[\w-]+", "parameters"',
            shape="object",
            before_name='{"name": "',
            after_name='", "parameters": ',
            after_arguments="}",
            separator="; ",
            openers={"<|python_tag|>": ""},
            bare_openers={"{": ""},
            end_tokens=("<|eom_id|>", "<|eot_id|>"),
        ),
        "phi4": Syntax(
            sign=r"<\|tool\|>.*<\|/tool\|>",
            shape="object",
            opening="<|tool_call|>[",
            ending="]<|/tool_call|>",
            openers={"<|tool_call|>": "<|tool_call|>", "functools[": "<|tool_call|>["},
            bare_openers={"[{": "<|tool_call|>"},
            end_tokens=("<|end|>",),
            **_IN_A_LIST,
        ),
        "deepseek-v3": Syntax(
            sign=f"{_CALL}function{_SEPARATOR}",
            before_name=f"{_CALL}function{_SEPARATOR}",
            after_name="\n```json\n",
            after_arguments="\n```" + _deepseek("call end"),
            separator="\n",
            **_DEEPSEEK,
        ),
        "deepseek-v3.1": Syntax(
            sign=rf"{_CALL}[\w-]+{_SEPARATOR}",
            before_name=_CALL,
            after_name=_SEPARATOR,
            after_arguments=_deepseek("call end"),
            **_DEEPSEEK,
        ),
    }
)
HARMONY_THINKING = Thinking(f"{CHANNEL}analysis{MESSAGE}", END, END)
THINKINGS = (
    Thinking("<think>", "</think>", "\n</think>"),
    Thinking("[THINK]", "[/THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>", "\n<channel|>"),
    Thinking("<seed:think>", "</seed:think>", "</seed:think>"),
)


def syntax_of(rendered: str) -> Syntax | None:
    """From a chat with a call in it, as a template rendered it."""
    return next((each for each in SYNTAXES.values() if re.search(each.sign, rendered)), None)
