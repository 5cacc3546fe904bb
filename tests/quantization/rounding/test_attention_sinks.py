import torch
import transformers as tf

import anybit
from anybit.quantization.plan import plan
from anybit.quantization.rounding.attention_sinks import match_sinks
from anybit.quantization.statistics.float32 import Float32Run


@torch.no_grad()
def test_only_a_row_with_huge_outputs_changes_and_it_becomes_exact(tiny_llama):
    model = tf.AutoModelForCausalLM.from_pretrained(tiny_llama)
    layer, outputs = model.model.layers[1].mlp.up_proj, []
    layer.register_forward_hook(lambda _, x, y: outputs.append((x[0].flatten(), y[0, 0, 7])))
    batch = {"input_ids": torch.tensor([[5, 9, 2]])}
    model(batch["input_ids"][:, :1])
    layer.weight[7] = outputs.pop()[0]
    model(batch["input_ids"][:, :1])
    targets = plan(model, anybit.QuantConfig("int4", embedding_format="int4"))
    parts = {each.key: each.grid.fit(each.matrix(), None) for each in targets}
    corrected = match_sinks(model, targets, lambda target: parts[target.key], [batch])
    before = {each.key: each.as_weight(parts[each.key]) for each in targets}
    after = {each.key: each.as_weight(corrected(each)) for each in targets}
    changed = {key: (after[key] != each).any(1).nonzero().tolist() for key, each in before.items()}
    assert changed["model.layers.1.mlp.up_proj.weight"] == [[7]]
    assert not any(rows for key, rows in changed.items() if "layers.0" in key)
    del outputs[1:]
    for weights in (before, after):
        with (run := Float32Run(model, targets, lambda each, own=weights: own[each.key])).running():
            run.forward(batch)
    wanted, rounded, matched = (y for _, y in outputs)
    assert abs(matched - wanted) < 0.02 * abs(rounded - wanted)
