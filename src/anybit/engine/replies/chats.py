"""From a chat and its options to a prompt, the rules that hold the reply, and its reader."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from anybit.engine.decoding.grammar import Constraint
from anybit.engine.decoding.schema_rules import MARKER
from anybit.engine.images import ImagePrompt
from anybit.engine.inputs import InputProcessor
from anybit.engine.params import SamplingParams
from anybit.engine.replies.call_grammar import ANY_ARGUMENTS, call_grammar, lead
from anybit.engine.replies.guide import Guide, Rules
from anybit.engine.replies.habits import PROBE_TOOL, Habits, described
from anybit.engine.replies.options import EFFORTS, ChatOptions
from anybit.engine.replies.reader import Expected, Reader, ReplyReader, Stage
from anybit.engine.replies.syntaxes import (
    CHANNEL,
    HARMONY_THINKING,
    MESSAGE,
    SYNTAXES,
    THINKINGS,
    Syntax,
    Thinking,
    syntax_of,
)
from anybit.engine.scheduling.request import Request
from anybit.engine.text.detokenizer import Detokenizer
from anybit.engine.text.messages import REASONING_KEYS, with_mended_arguments
from anybit.engine.text.tokenizer import Chat
from anybit.errors import InputError, OptionError, suggestion

if TYPE_CHECKING:
    from anybit.engine.replies.response_template import ResponseTemplate

# Tokens of reasoning, for a template that has no word for the effort.
_BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 8192}
_HARMONY_EFFORTS = ("low", "medium", "high")  # its template would print any word
_CUE_TOKENS = 4096  # at a prompt's end, among which the reply's beginning is looked for


class Chats:
    """For one model or adapter. `tool_format` names one of SYNTAXES, and `chat_template` takes the
    place of the model's own."""

    def __init__(
        self,
        inputs: InputProcessor,
        tool_format: str | None = None,
        chat_template: str | None = None,
    ) -> None:
        if tool_format is not None and tool_format not in SYNTAXES:
            hint = suggestion(tool_format, SYNTAXES) or f" There are {', '.join(SYNTAXES)}."
            raise InputError(f"There is no tool format {tool_format!r:.40}.{hint}")
        self._inputs, self._tokenizer = inputs, inputs.tokenizer
        self._tool_format, self._chat_template = tool_format, chat_template
        self._habits = Habits(inputs.tokenizer, chat_template)

    def prepare(
        self, messages: Chat, options: ChatOptions | None = None, opens_paths: bool = False
    ) -> "Turn":
        """Leave `opens_paths` off for a chat from elsewhere, whose images could name any file."""
        options = options or ChatOptions()
        tools, syntax = options.callable_tools, self._own_syntax
        holds_calls = bool(tools) and (
            options.tool_choice == "required"
            or len(tools) < len(options.tools)
            or any(each.strict for each in tools)
        )
        template = None if holds_calls or options.output else self._overriding_template
        knows_calls = bool(syntax or (template and template.field("tool_calls")))
        is_plain = bool(tools) and not (knows_calls and self._habits.shows_tools)
        template = None if is_plain else template
        variables, budget = self._reasoning(options)
        prompt = self._prompt(messages, options, is_plain, variables, opens_paths)
        ids = prompt.ids if isinstance(prompt, ImagePrompt) else prompt
        context = [each for each in ids[-_CUE_TOKENS:] if each < self._inputs.vocabulary]
        cue = self._tokenizer.decode(context if template else context[-16:], False)
        begun = _text_of(messages[-1]) if options.continue_final_message else None
        is_single = bool(tools) and not (
            options.parallel_calls
            and self._habits.takes_several_calls
            and syntax is not SYNTAXES["harmony"]  # whose end token closes a call
            and not (is_plain and options.tool_choice == "required")  # it might never stop
        )
        expected = Expected(
            syntax=syntax or SYNTAXES["hermes"],
            thinking=self._thinking,
            stage=_stage(self._thinking, cue, begun),
            is_continued=bool(begun) or (begun is not None and cue.endswith(MESSAGE)),
            tools={each.name: each.schema for each in tools},
            most_calls=1 if is_single else None,
            is_verbatim=options.output is not None,
        )
        return Turn(
            prompt,
            ids,
            self._inputs,
            options,
            expected,
            holds_calls=holds_calls or is_plain,
            is_plain=is_plain,
            budget=budget if self._thinking else None,
            template=template,
            begun=template.begun(cue) if template else begun or "",
        )

    def _prompt(
        self,
        messages: Chat,
        options: ChatOptions,
        is_plain: bool,
        variables: Mapping[str, Any],
        opens_paths: bool,
    ) -> list[int] | ImagePrompt:
        if not isinstance(messages, list | tuple) or not messages:
            raise OptionError("A chat needs at least one message.", "messages")
        if not isinstance(messages[0], Mapping) or not isinstance(messages[-1], Mapping):
            raise OptionError("A message must be a dict with a role and a content.", "messages")
        if options.continue_final_message and messages[-1].get("tool_calls"):
            raise OptionError("A message with calls cannot be continued.", "continue_final_message")
        shown = options.tools if options.callable_tools else ()
        tools = described(shown, bool(shown) and self._habits.needs_full_tools)
        try:
            return self._inputs.encode(
                list(map(with_mended_arguments, messages)),
                opens_paths,
                **variables,
                tools=tools,
                chat_template=self._chat_template,
                continue_last=options.continue_final_message,
                add_generation_prompt=options.add_generation_prompt,
                rewrite=partial(self._habits.rewritten, syntax=self._own_syntax, is_plain=is_plain),
            )
        except InputError as error:
            if type(error) is not InputError:  # such as a prompt that is too long
                raise
            raise OptionError(str(error), "messages") from error

    def _reasoning(self, options: ChatOptions) -> tuple[dict[str, Any], int | None]:
        """The template's variables, and the budget. The caller's own variables come first."""
        effort, budget = options.reasoning_effort, options.reasoning_budget
        variables: dict[str, Any] = {}
        if effort or budget is not None:
            variables = dict.fromkeys(
                ("enable_thinking", "thinking"), effort != "none" and budget != 0
            )
        if effort:
            known = self._habits.efforts
            if self._thinking is HARMONY_THINKING:
                known = [each for each in known if each in _HARMONY_EFFORTS]
            known = [each for each in known if effort == "none" or each != "none"]
            rank = EFFORTS.index(effort)
            if word := min(known, key=lambda each: abs(EFFORTS.index(each) - rank), default=None):
                variables["reasoning_effort"] = word
            if budget is None and (word != effort or effort == "none"):
                budget = _BUDGETS.get(effort)
        if options.template_variables.get("enable_thinking") is True and effort == "none":
            budget = options.reasoning_budget
        return variables | dict(options.template_variables), budget

    @cached_property
    def _own_syntax(self) -> Syntax | None:
        return SYNTAXES[self._tool_format] if self._tool_format else syntax_of(self._habits.example)

    @cached_property
    def _thinking(self) -> Thinking | None:
        if self._own_syntax is SYNTAXES["harmony"]:
            return HARMONY_THINKING
        if self._response_template and self._response_template.thinking:
            return self._response_template.thinking
        backend = self._tokenizer.backend
        written = [each for each in THINKINGS if each.closing in self._habits.source]
        known = [each for each in THINKINGS if backend and backend.token_to_id(each.closing)]
        return next(iter(written + known), None)

    @cached_property
    def _response_template(self) -> "ResponseTemplate | None":
        if (given := self._tokenizer.response_template) is None:
            return None
        # Most models have none, and start sooner without the regex library.
        from anybit.engine.replies.response_template import ResponseTemplate

        try:
            return ResponseTemplate(given)
        except ValueError as error:
            warnings.warn(f"The model's response_template is not used: {error}.", stacklevel=1)
            return None

    @cached_property
    def _overriding_template(self) -> "ResponseTemplate | None":
        """The model's own, unless it says what the family's syntax does, whose calls can stream."""
        template, syntax, thinking = self._response_template, self._own_syntax, self._thinking
        if not template or self._tool_format:
            return None
        if not syntax:
            return template
        expected = Expected(syntax=syntax, tools={PROBE_TOOL.name: PROBE_TOOL.schema})

        def read(text: str) -> Any:
            reader = template.reader(expected)
            reader.read(text, is_last=True)
            return reader.reply

        call = {"name": PROBE_TOOL.name, "arguments": {"a": 1}}
        calls = (syntax.written([call]), template.begun(self._habits.example_turn))
        reasoning = f"{thinking.opening}\na{thinking.closing}" if thinking else ""
        agrees = (
            (not template.field("tool_calls") or any(read(each).calls for each in calls))
            and (not template.field(*REASONING_KEYS) or read(reasoning).reasoning == "a")
            and (syntax.shape == "harmony" or read("a").text == "a")
        )
        return None if agrees else template


@dataclass(frozen=True)
class Turn:
    """One reply that is about to be written."""

    prompt: list[int] | ImagePrompt
    ids: list[int]
    inputs: InputProcessor
    options: ChatOptions
    expected: Expected
    holds_calls: bool
    is_plain: bool  # the tools are explained in words, since the template cannot show them
    budget: int | None
    template: "ResponseTemplate | None"
    begun: str  # the part of the reply that is in the prompt

    def reader(self) -> Reader:
        """One for each request."""
        if self.template is None:
            return ReplyReader(self.expected)
        ends = sorted({*self._end_ids, *self.inputs.defaults.eos_token_ids})
        texts = [self.inputs.tokenizer.decode([each], False) for each in ends if each >= 0]
        return self.template.reader(self.expected, self.begun, texts)

    def requests(self, params: SamplingParams) -> list[Request]:
        """One for each of `n`. This compiles the grammars."""
        if params.json_schema is not None:
            raise InputError("Give a chat's schema as the output of its ChatOptions.")
        if not params.ignore_eos:
            params = replace(params, stop_token_ids=[*params.stop_token_ids, *self._end_ids])
        return self.inputs.requests(self.prompt, params, self._shown, self._guide())

    @property
    def _end_ids(self) -> list[int]:
        tokenizer = self.inputs.tokenizer
        own = map(tokenizer.special_tokens.get, self.expected.syntax.end_tokens)
        ends = (tokenizer.eos_id, *own)
        return [each for each in ends if each is not None and each < self.inputs.vocabulary]

    @property
    def _shown(self) -> set[str]:
        """The special tokens that the reader needs."""
        syntax, thinking = self.expected.syntax, self.expected.thinking
        shown = syntax.markers if self.expected.tools or syntax.shape == "harmony" else set()
        if thinking:
            shown |= {thinking.opening, thinking.closing, *MARKER.findall(thinking.opening)}
        if self.template:
            shown |= set(filter(self.template.mentions, self.inputs.tokenizer.special_tokens))
        return shown

    def _guide(self) -> Guide | None:
        expected, options, tokenizer = self.expected, self.options, self.inputs.tokenizer
        if self.template:  # whose calls no other reader would find
            expected = replace(expected, tools={}, most_calls=None)
        is_required, thinking = options.tool_choice == "required", expected.thinking
        has_output = options.output is not None and not is_required
        calls = self._calls() if self.holds_calls or (has_output and expected.tools) else None
        answers = [self._output()] if has_output else []
        if calls and (is_required or has_output):
            answers, calls = [*answers, calls], None
        if not (answers or calls or expected.most_calls or self.budget is not None):
            return None
        may_open = answers and expected.stage == "opening" and self.budget != 0
        is_harmony = thinking is HARMONY_THINKING
        context = [each for each in self.ids[-8:] if each < self.inputs.vocabulary]
        rules = Rules(
            expected=expected,
            detokenizer=partial(Detokenizer, tokenizer.decoder(self._shown), context, ()),
            answers=answers,
            opening=self._opening(thinking) if thinking and may_open else None,
            calls=calls,
            is_strict=any(each.strict for each in options.callable_tools),
            budget=self.budget,
            cut=tokenizer.encode(thinking.cut, False) if thinking else (),
            reopening=tokenizer.encode(HARMONY_THINKING.opening, False)[:2] if is_harmony else (),
        )
        return Guide(rules)

    @property
    def _may_reason(self) -> bool:
        return self.expected.thinking is not None and not self.expected.has_begun_answer

    def _calls(self) -> Constraint:
        """A model that chose to call, in a syntax that it knows, is held only if it must be."""
        is_free = not self.is_plain and self.options.tool_choice != "required"
        tools = [
            replace(each, parameters=ANY_ARGUMENTS) if is_free and not each.strict else each
            for each in self.options.callable_tools
        ]
        syntax, is_single = self.expected.syntax, self.expected.most_calls == 1
        return call_grammar(self.inputs.grammars, syntax, tools, self._may_reason, is_single)

    def _output(self) -> Constraint:
        grammars, syntax, before = self.inputs.grammars, self.expected.syntax, ""
        if self._may_reason:
            lark = grammars.lark()
            header = lark.marked(f"{CHANNEL}final{MESSAGE}") if syntax.shape == "harmony" else ""
            before = f"{lead(lark, syntax, may_reason=True)} {header}"
        try:
            output = grammars.compile(self.options.output or {}, before)
        except InputError as error:
            raise OptionError(str(error), "output") from error
        # A message to continue is the output's beginning, or else a lead-in to it.
        return (self.expected.has_begun_answer and output.after(self.begun)) or output

    def _opening(self, thinking: Thinking) -> Constraint:
        lark = self.inputs.grammars.lark()
        return self.inputs.grammars.from_lark(
            lark.source(f'"\\n"? {lark.marked(thinking.opening)}')
        )


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    parts: Sequence[Any] = content if isinstance(content, list) else [content]
    texts = (each.get("text") if isinstance(each, Mapping) else each for each in parts)
    return "".join(each for each in texts if isinstance(each, str))


def _stage(thinking: Thinking | None, cue: str, begun: str | None) -> Stage:
    """From the prompt's end, and the message that it continues."""
    if thinking and (begun or "").rfind(thinking.opening) > (begun or "").rfind(thinking.closing):
        return "reasoning"
    if thinking and cue.rstrip().endswith(thinking.opening):
        return "reasoning"
    if begun or (begun is not None and cue.endswith(MESSAGE)):
        return "answer"
    return "answer" if thinking and cue.rstrip().endswith(thinking.closing) else "opening"
