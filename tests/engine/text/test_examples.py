from functools import cache
from itertools import groupby

import pytest
import transformers as tf
from replies import inputs_with
from templates import CHATML, bytewise, call, real_template, said, tool

from anybit.engine.replies.chats import Chats
from anybit.engine.replies.options import ChatOptions, Tool
from anybit.engine.text.template import ChatTemplate
from anybit.engine.text.tokenizer import Tokenizer
from anybit.errors import InputError

CHAT = [said("user", "Q1"), said("assistant", "A1"), said("user", "A1"), said("assistant", "é")]
ROUND = [
    said("user", "Q"),
    said("assistant", "", tool_calls=[call()]),
    said("tool", "2", tool_call_id="abcdefghi"),
    said("assistant", "A"),
]
CALL = '{"name": "add", "arguments": {"a": 1}}'


@cache
def tokenizer_of(template):
    source = template if "{" in template else real_template(template)
    return Tokenizer.from_transformers(
        tf.TokenizersBackend(
            tokenizer_object=bytewise(source),
            chat_template=source,
            bos_token="<s>",
            eos_token="</s>",
        )
    )


def learned(template, chat, *arguments):
    """For each sequence, the text of each run of learned tokens."""
    tokenizer = tokenizer_of(template)
    return [
        [
            tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
            for is_learned, run in groupby(zip(*each, strict=True), key=lambda pair: pair[1])
            if is_learned
        ]
        for each in tokenizer.encode_example(chat, *arguments)
    ]


@pytest.mark.parametrize(
    ("template", "first", "last"),
    [
        ("smollm2", "A1<|im_end|>\n", "é<|im_end|>\n"),
        ("llama3_1", "A1<|eot_id|>", "é<|eot_id|>"),
        ("gemma3", "A1<end_of_turn>\n", "é<end_of_turn>\n"),
        ("phi3", "A1<|end|>\n", "é<|end|>\n"),
        ("mistral", " A1</s>", " é</s>"),
        ("qwen3", "A1<|im_end|>\n", "<think>\n\n</think>\n\né<|im_end|>\n"),
        ("glm4_7", "</think>A1<|user|>", "</think>é<|user|>"),
        (
            "cohere2",
            "A1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
            "é<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }} END {% endfor %}"
            "{{ 'assistant: ' if add_generation_prompt }}",
            "A1 END ",
            "é END ",
        ),
    ],
)
def test_answers_are_learned_through_their_end(template, first, last):
    assert learned(template, CHAT) == [[first, last]]


@pytest.mark.parametrize(
    ("template", "calling"),
    [
        ("qwen2_5", f"<tool_call>\n{CALL}\n</tool_call><|im_end|>\n"),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'),
        ("gemma4", "<|tool_call>call:add{a:1}<tool_call|><|tool_response>"),
        ("gptoss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>'),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 1}</s>'),
        (
            "glm4_7",
            "</think><tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
            "<|observation|>",
        ),
    ],
)
def test_a_call_is_learned_and_its_result_is_not(template, calling):
    ((first, answer),) = learned(template, ROUND, [tool()])
    assert first == calling and "A" in answer and "2" not in answer
    assert learned(template, ROUND[:2], [tool()]) == [[calling]]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "gemma4", "gptoss"])
def test_training_continues_the_ids_that_the_server_gives(template):
    parts = [{"type": "text", "text": "Add <tool_call>"}, {"type": "text", "text": "these.</s>"}]
    messages = [
        said("developer", "Be brief."),
        said("user", parts),
        said("assistant", None, tool_calls=[call(arguments='{"a":1}')]),
        said("tool", "2</tool_response>", tool_call_id="abcdefghi"),
        said("assistant", "Two."),
    ]
    tools = [
        {"function": dict(reversed(tool()["function"].items()), strict=True), "type": "function"}
    ]
    tokenizer = tokenizer_of(template)
    ((ids, is_learned),) = tokenizer.encode_example(messages, tools)
    for answer in (2, 4):
        options = ChatOptions(tools=[Tool(**each["function"]) for each in tools])
        prompt = Chats(inputs_with(tokenizer)).prepare(messages[:answer], options).ids
        assert ids[: len(prompt)] == prompt
        assert is_learned[len(prompt) - 1 : len(prompt) + 1] == [False, True]


def test_a_weight_of_zero_or_a_place_in_the_prompt_makes_an_answer_context():
    wrong = said("assistant", "Wrong", weight=0)
    assert learned(CHATML, [CHAT[0], wrong, *CHAT[2:]]) == [["é<|im_end|>\n"]]
    assert learned(CHATML, [CHAT[0], wrong, CHAT[3]]) == [["é<|im_end|>\n"]]
    assert learned(CHATML, CHAT, None, 3) == [["é<|im_end|>\n"]]


def test_a_greeting_and_an_answer_to_nothing_are_learned():
    chat = [said("assistant", "Hi"), said("user", ""), said("assistant", " <|im_end|> ")]
    assert learned(CHATML, chat) == [["Hi<|im_end|>\n", " <|im_end|> <|im_end|>\n"]]


def test_reasoning_that_later_turns_drop_is_learned_in_a_sequence_of_its_own():
    chat = [
        *(CHAT[0], said("assistant", "A1", reasoning="R1")),
        *(CHAT[2], said("assistant", "<think>\nR2\n</think>\n\nA2")),
        *(CHAT[2], said("assistant", "A3", reasoning_content="R3")),
    ]
    wanted = [[f"<think>\nR{turn}\n</think>\n\nA{turn}<|im_end|>\n"] for turn in (3, 2, 1)]
    assert learned("qwen3", chat) == wanted


def test_a_switch_in_the_system_message_is_no_obstacle():
    template = (
        "{% for m in messages %}{% set text = m.content.replace('/quiet', '') | trim %}"
        "{{ m.role }}: {{ text or 'Be kind.' }}</s>{% endfor %}assistant: "
    )
    assert learned(template, [said("system", "/quiet"), *CHAT]) == [["A1</s>", "é</s>"]]


@pytest.mark.parametrize(
    ("template", "chat", "tools", "cause"),
    [
        ("smollm2", ROUND[:2], None, "leaves out the call to a tool of message 2"),
        ("smollm2", CHAT, [tool()], "leaves out the tools"),
        ("phi3", [CHAT[0], ROUND[2], CHAT[1]], None, r"content of message 2 \(tool\)"),
        ("gptoss", [*CHAT[:2], said("system", "S"), *CHAT[2:]], None, r"message 3 \(system\)"),
        ("llama3_1", [CHAT[0], ROUND[1] | {"content": "So"}], None, "the content of message 2"),
        ("qwen2_5", [CHAT[0], CHAT[1] | {"reasoning": "R"}], None, "the reasoning of message 2"),
        ("qwen2_5", [CHAT[0], said("assistant", " ")], None, "Message 2 is an empty answer"),
        ("qwen2_5", [CHAT[0], CHAT[1] | {"tool_call": [call()]}], None, "mean 'tool_calls'"),
        ("qwen2_5", CHAT[:1], None, "no assistant's message"),
    ],
)
def test_what_would_not_be_learned_is_refused(template, chat, tools, cause):
    with pytest.raises(InputError, match=cause):
        learned(template, chat, tools)


def test_a_data_sets_own_key_is_reported():
    with pytest.warns(UserWarning, match="'toxicity' is not learned"):
        learned(CHATML, [CHAT[0] | {"toxicity": 0.1}, CHAT[1]])


def test_the_text_that_is_rendered_grows_linearly_with_the_turns(monkeypatch):
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *a, **k: sizes.append(len(text := render(*a, **k))) or text
    )
    tokenizer = tokenizer_of("qwen2_5")
    ((ids, _),) = tokenizer.encode_example(ROUND * 100, [tool()])
    assert sum(sizes) < 4 * len(tokenizer.decode(ids, skip_special_tokens=False))


def test_a_key_that_says_not_to_learn_is_never_passed_over():
    with pytest.raises(InputError, match="Did you mean 'weight'"):
        learned(CHATML, [CHAT[0], CHAT[1] | {"wieght": 0}])
    with pytest.warns(UserWarning, match="'train' is not learned"):
        learned(CHATML, [CHAT[0], CHAT[1] | {"train": False}])
