"""Registers the model "anybit" with lm-eval. `import anybit` runs this once lm-eval is imported."""

from lm_eval.api.registry import model_registry

if "anybit" not in model_registry:
    model_registry.register("anybit", target="anybit.integrations.lm_eval.model:HarnessModel")
