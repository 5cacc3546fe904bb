import json

import pytest
import torch
import transformers as tf
from architectures import random_model
from hypothesis import given
from hypothesis import strategies as st

import anybit
from anybit.finetune import loss
from anybit.finetune.data import IGNORED, Sample, padded, read_samples, split_by_tokens

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say: yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "<think>hm</think>oui é"},
]


@pytest.fixture
def learned(hub, tmp_path):
    """The text of each sample's learned tokens."""
    tokenizer = tf.AutoTokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))

    def read(*records, length=512, template=None):
        tokenizer.chat_template = template or tokenizer.chat_template
        (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        samples = read_samples(path, tokenizer, length)
        return [tokenizer.decode(each.ids[each.is_learned]) for each in samples]

    return read


def test_only_answers_are_learned_with_the_token_that_ends_them(learned):
    last = "<think>hm</think>oui é<|im_end|>\n"
    assert learned(
        {"messages": CHAT},
        {"prompt": CHAT[:4], "completion": CHAT[4:]},
        {"prompt": "Two and two make", "completion": " four."},
        {"text": "One two three"},
    ) == ["yes<|im_end|>\n" + last, last, " four.<|im_end|>", " two three<|im_end|>"]


def test_a_template_that_rewrites_earlier_turns_still_marks_them(learned):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}<new>{% endif %}{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    assert learned({"messages": CHAT}, template=template) == [
        "yes<|im_end|><new><think>hm</think>oui é<|im_end|>\n"
    ]


def test_a_tool_call_is_learned_where_the_template_drops_earlier_reasoning(learned):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}call {{ c.name }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
    )
    call = {"role": "assistant", "content": "So ", "tool_calls": [{"name": "look"}]}
    chat = [CHAT[1], call, {"role": "tool", "content": "seen"}, CHAT[2]]
    (found,) = learned({"messages": chat}, template=template)
    assert found.startswith("So call look<|im_end|>") and found.endswith("think>yes<|im_end|>")


def test_tools_and_their_calls_reach_the_template(learned):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}
    template = (
        "{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %} {{ c.function.name }} of {{ tools | length }}{% endfor %}"
        "{% endfor %}"
    )
    record = {"messages": [CHAT[1], call], "tools": [{"type": "function"}]}
    assert learned(record, template=template) == [" look of 1"]


def test_a_long_text_is_split_and_a_long_answer_cut_with_a_warning(learned):
    assert learned({"text": "a b c d e f g"}, length=4) == [" b c d", " f g<|im_end|>"]
    with pytest.warns(UserWarning, match="1 of the examples are cut at 4 tokens, first .* line 1"):
        assert learned({"prompt": "a b", "completion": " c d e"}, length=4) == [" c d"]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": CHAT[:2]}, "no assistant's message"),
        ({"prompt": "a", "completion": ""}, "an empty completion"),
        ({"prompt": "a " * 600, "completion": "b"}, "no answer within its first 512 tokens"),
        ({"text": " "}, "an empty text"),
        ({"question": "a"}, "neither text nor messages"),
    ],
)
def test_a_bad_line_is_named(learned, record, problem):
    with pytest.raises(anybit.AnybitError, match=f"line 2 has {problem}"):
        learned({"text": "a b"}, record)


@given(st.lists(st.integers(2, 60), max_size=20), st.integers(1, 150))
def test_splitting_a_batch_keeps_every_label_within_the_limit(lengths, limit):
    samples = [Sample(torch.arange(each), torch.arange(each) % 2 == 1) for each in lengths]
    runs = [padded(run) for run in split_by_tokens(samples, limit)]
    assert all(ids.numel() <= limit or len(ids) == 1 for ids, _ in runs)
    assert all((labels == ids + 1)[labels != IGNORED].all() for ids, labels in runs)
    assert sum((labels != IGNORED).sum() for _, labels in runs) == sum(n // 2 for n in lengths)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_the_chunked_loss_is_the_models_own_with_few_logits_at_once(name, monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", {"cpu": 1})
    model, sizes = random_model(name).requires_grad_(False), []
    trained = next(each for key, each in model.named_parameters() if ".0.mlp" in key)
    trained.requires_grad_()
    samples = [Sample(torch.randint(101, (n,)), torch.arange(n) > 3) for n in (50, 20)]
    wanted = 0
    for each in samples:
        labels = each.ids.where(each.is_learned, IGNORED)
        wanted += model(each.ids[None], labels=labels[None]).loss * each.learned
    model.lm_head.register_forward_hook(lambda _, x, y: sizes.append(y.shape[:-1].numel()))
    found = loss.ChunkedLoss(model)(*padded(samples))
    assert max(sizes) == 16
    torch.testing.assert_close(found, wanted)
    gradients = (torch.autograd.grad(each / 3, trained) for each in (found, wanted))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_a_model_that_changes_its_logits_in_an_unknown_way_is_refused():
    model = random_model("llama")
    model.register_forward_hook(lambda _, x, output: output.logits.mul_(2) is None or None)
    with pytest.raises(anybit.AnybitError, match="makes its logits in a way"):
        loss.ChunkedLoss(model)(torch.ones(1, 4).long(), torch.ones(1, 4).long())
