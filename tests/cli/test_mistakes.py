import shlex

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run {float} ' '", "prompt is empty"),
        ("run {quantized} " + "x" * 600, "limit is 511"),
        ("run {quantized} hi --format int8", "already quantized, with format 'any4'"),
        ("quantize {quantized} -o {tmp}/out", "already quantized"),
        ("quantize {float} -o {float} --force", "would replace"),
        ("quantize {float} -o {tmp}/out --skip nothing", "matches no"),
        ("run {quantized} caf\udce9", "not UTF-8"),
        ("run " + "y" * 300, "neither"),
        ("inspect {tmp}", "no config.json"),
        ("eval {float} --text {tmp}/absent", "Cannot read"),
        ("eval {float} --text {float}/chat_template.jinja --window 999", "context"),
        ("bench --shape 999999x999999", "at most"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_one_message(
    anybit, tiny_llama, quantized_llama, tmp_path, arguments, message
):
    words = shlex.split(arguments.format(float=tiny_llama, quantized=quantized_llama, tmp=tmp_path))
    error = anybit(*words, fails=True)
    error = error.partition("\n")[2] if error.startswith("Running on ") else error
    assert error.startswith("anybit: error: ") and error.count("\n") == 1 and message in error
