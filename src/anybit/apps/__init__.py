"""What users do with a model, on the engine or, where it lacks the model, on Transformers."""
