"""Our models in lm-eval."""
