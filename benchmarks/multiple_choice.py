"""Zero-shot multiple choice, scored as lm-eval's `acc` on ARC: the likeliest answer is chosen.

A question has the columns of `allenai/ai2_arc`. Its answers share one pass, each seeing only the
question and itself, which takes a third of the tokens.
"""

from typing import Any

import torch
from tqdm.auto import tqdm

_QUESTIONS_AT_ONCE = 8


def right_answers(model: Any, tokenizer: Any, questions: list[dict[str, Any]]) -> list[bool]:
    marks = []
    for first in tqdm(range(0, len(questions), _QUESTIONS_AT_ONCE), desc="Answering"):
        some = questions[first : first + _QUESTIONS_AT_ONCE]
        for question, scores in zip(some, log_likelihoods(model, tokenizer, some), strict=True):
            chosen = question["choices"]["label"][scores.index(max(scores))]
            marks.append(chosen == question["answerKey"])
    return marks


def log_likelihoods(model: Any, tokenizer: Any, questions: list[Any]) -> list[list[float]]:
    """Of each answer to each question."""
    ids: list[int] = []
    seen: list[list[int]] = []  # for each token, the places that it attends to, ending at its own

    def append(tokens: list[int], context: list[int]) -> list[int]:
        for token in tokens:
            context = [*context, len(ids)]
            ids.append(token)
            seen.append(context)
        return context

    answers = []
    for question in questions:
        context = append(tokenizer.encode(f"Question: {question['question']}\nAnswer:"), [])
        texts = question["choices"]["text"]
        own = [tokenizer.encode(f" {text}", add_special_tokens=False) for text in texts]
        answers.append([(append(each[:-1], context)[-len(each) :], each) for each in own])

    mask = torch.full((len(ids), len(ids)), -torch.inf)
    for row, places in zip(mask, seen, strict=True):
        row[places] = 0
    positions = torch.tensor([[len(places) - 1 for places in seen]])
    output = model(torch.tensor([ids]), mask[None, None], positions, use_cache=False)
    logs = output.logits[0].log_softmax(-1)
    return [[logs[places, tokens].sum().item() for places, tokens in own] for own in answers]
