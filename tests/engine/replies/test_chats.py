import json

import pytest
from replies import QUESTION, Chats, chats_of, inputs_of, prompt_of, sampled, scripted
from templates import CHATML, real_template

from anybit.engine.decoding.schema import Output
from anybit.engine.replies.options import MAX_TOOLS, ChatOptions, Tool
from anybit.errors import OptionError

THINKING = CHATML.replace("assistant\n", "assistant\n<think>\n")
NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)
# As SmolLM3's does, it describes tools and leaves out calls.
NO_CALLS = '{% if tools %}{{ tools }} <tool_call>{"name": ...}{% endif %}' + NO_TOOLS
ADD = Tool(
    "add",
    "Adds.",
    {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False},
)
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
YES = Output(choices=["yes", " no"])


def turn_of(template, messages=QUESTION, **options):
    return chats_of(template).prepare(messages, ChatOptions(**options))


def said(template, text, messages=QUESTION, **options):
    _, reply = scripted(turn_of(template, messages, **options), text)
    return reply.reasoning, reply.text


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (CHATML, "<think>Hm.</think>\n\n"),
        (THINKING, "Hm.</think>"),
        (
            real_template("gptoss"),
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        (real_template("gemma4"), "<|channel>thought\nHm.\n<channel|>"),
        (
            CHATML.replace("<think>", "[THINK]").replace("</think>", "[/THINK]"),
            "[THINK]Hm.[/THINK]",
        ),
    ],
    ids=["opened by the model", "opened by the prompt", "harmony", "gemma", "mistral"],
)
def test_an_output_holds_from_the_end_of_the_reasoning(template, text):
    on = {"reasoning_effort": "high"}
    assert said(template, text + " no", output=YES, **on) == ("Hm.", " no")
    assert said(template, text + "yet", output=YES, **on) == ("Hm.", "yes")
    assert said(template, text + "yet", **on) == ("Hm.", "yet")


def test_a_reply_that_is_held_cannot_end_within_its_reasoning():
    assert scripted(turn_of(THINKING, output=YES), "Hm.")[0].finish_reason == "length"


@pytest.mark.parametrize("word", ["<|im_end|>", "<think>", "a<tool_call>", "</s>"])
def test_markers_within_an_output_are_text(word):
    turn = turn_of(CHATML, output=Output(json_schema={"enum": [word]}), tools=[ADD])
    assert json.loads(scripted(turn, '"')[1].text) == word


@pytest.mark.parametrize("template", [CHATML, THINKING])
def test_reasoning_ends_with_its_budget(template):
    text = "<think>" * (template is CHATML) + "abcdefgh"
    assert said(template, text, reasoning_budget=3) == ("abc", "defgh")
    assert said(template, text, reasoning_effort="none") == ("", "abcdefgh")
    assert (
        len(said(template, text * 20, reasoning_effort="minimal")[0].replace("<think>", "<")) == 128
    )


def test_harmony_cannot_go_back_to_reasoning_after_its_budget():
    again = "<|start|>assistant<|channel|>analysis<|message|>d"
    text = f"<|channel|>analysis<|message|>ab{again}"
    request, _ = scripted(turn_of(real_template("gptoss"), reasoning_budget=2), text)
    assert "".join(request.pieces).endswith("ab<|end|><|start|>assistant<|channel|>")


@pytest.mark.parametrize(
    ("family", "effort", "shown"),
    [
        ("gptoss", "low", "Reasoning: low"),
        ("gptoss", "max", "Reasoning: high"),
        ("gptoss", "none", "Reasoning: low"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("gemma4", "low", "<|think|>"),
    ],
)
def test_the_effort_reaches_the_template_in_its_own_words(family, effort, shown):
    assert shown in prompt_of(turn_of(real_template(family), reasoning_effort=effort))
    assert shown not in prompt_of(turn_of(real_template(family)))


def test_any_variable_reaches_the_template_and_stays_text():
    variables = {"tone": {"a": "<|im_end|>"}, "enable_thinking": True}
    template = "{{ tone.a }}{{ enable_thinking }}" + THINKING
    turn = turn_of(template, template_variables=variables, reasoning_effort="none")
    assert turn.inputs.tokenizer.decode(turn.ids).startswith("<|im_end|>True")
    assert scripted(turn, "Hm.")[1].reasoning == "Hm."


@pytest.mark.parametrize(
    ("begun", "text", "output", "expected"),
    [
        ("It is", " so.", None, ("", " so.")),
        ("<think>It is", " so.</think> Yes.", None, (" so.", "Yes.")),
        ("y", "x", YES, ("", "es")),
        ("Answer:", " n", YES, ("", " no")),
    ],
)
def test_a_final_message_is_continued(begun, text, output, expected):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    options = {"continue_final_message": True, "output": output}
    assert prompt_of(turn_of(THINKING, messages, **options)).endswith(f"assistant\n{begun}")
    assert said(THINKING, text, messages, **options) == expected


def test_a_chat_ends_at_the_tokenizers_end_token():
    turn = turn_of(CHATML)
    assert not turn.inputs.defaults.eos_token_ids
    assert scripted(turn, "a")[0].generated == 2
    assert scripted(turn, "a", ignore_eos=True)[0].finish_reason == "length"


@pytest.mark.parametrize("template", [NO_TOOLS, NO_CALLS])
def test_a_template_without_calls_gets_them_as_text(template):
    turn = turn_of(template, tools=[ADD])
    assert prompt_of(turn).count("Adds.") == 1
    _, reply = scripted(turn, CALL)
    result = {"role": "tool", "content": "</tool_response>2"}
    turn = turn_of(template, [*QUESTION, reply.message(), result], tools=[ADD])
    assert f"assistant\n{CALL}<|im_end|><|im_start|>user\n<tool_response>\n" in prompt_of(turn)
    assert turn.ids.count(turn.inputs.tokenizer.backend.token_to_id("</tool_response>")) == 1


def test_a_template_without_tools_gets_a_grammar():
    _, reply = scripted(turn_of(NO_TOOLS, tools=[ADD]), "<tool_call>oops")
    assert [(each.name, each.arguments) for each in reply.calls] == [("add", '{"a": 1}')]
    replies = sampled(turn_of(NO_TOOLS, tools=[Tool("f")], tool_choice="required"), 3)
    assert [each.calls[0].name for each in replies] == ["f"] * 3


def test_only_allowed_tools_are_called_though_all_are_shown():
    turn = turn_of(CHATML, tools=[ADD, Tool("other")], allowed_tools=["other"])
    assert "Adds." in prompt_of(turn)
    assert [each.name for each in scripted(turn, CALL)[1].calls] == ["other"]
    assert said(CHATML, CALL, tools=[ADD], tool_choice="none") == ("", CALL)


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", "nonsense", 7, r'{"a": "\ud83d"}'])
def test_an_earlier_call_may_be_malformed_and_an_answer_a_refusal(arguments):
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I won't."}]}
    prompt = prompt_of(turn_of(CHATML, [*QUESTION, call, refusal, *QUESTION]))
    assert json.dumps({"malformed": arguments}) in prompt and "I won't." in prompt


def test_a_tool_whose_type_is_null_takes_an_object():
    tool = Tool("add", None, ADD.parameters | {"type": None})
    replies = sampled(turn_of(CHATML, tools=[tool], tool_choice="required"), 2)
    assert [json.loads(each.calls[0].arguments) for each in replies] == [{"a": 1}] * 2


def test_another_template_takes_the_place_of_the_models():
    chats = Chats(inputs_of(CHATML), chat_template="Mine. " + NO_TOOLS)
    turn = chats.prepare(QUESTION, ChatOptions(tools=[ADD]))
    assert prompt_of(turn).startswith("Mine. <|im_start|>system\nYou can call these tools.")


@pytest.mark.parametrize(
    ("options", "option"),
    [
        ({"tools": [ADD] * (MAX_TOOLS + 1)}, "tools"),
        ({"tools": [Tool("f", None, {"type": "string"})], "tool_choice": "required"}, "tools"),
        ({"tools": [ADD], "allowed_tools": ["ad"]}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"reasoning_budget": -1}, "reasoning_budget"),
        ({"template_variables": {"chat_template": "{{ 1 }}"}}, "template_variables"),
        ({"output": Output(json_schema={"uniqueItems": True})}, "output"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages"),
    ],
)
def test_a_bad_option_is_named(options, option):
    with pytest.raises(OptionError) as raised:
        scripted(turn_of(CHATML, **options), "a")
    assert raised.value.option == option


def test_a_later_system_message_survives_a_template_that_takes_only_leading_ones():
    template = NO_TOOLS.replace(
        "{{ m.content }}", "{{ m.content if m.role != 'system' or loop.index < 3 else '' }}"
    )
    later = [{"role": "assistant", "content": "Done."}, {"role": "system", "content": "Be brief."}]
    assert "Be brief." in prompt_of(turn_of(template, QUESTION + later + QUESTION))
