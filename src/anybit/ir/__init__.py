"""What the engine and the backends share: a model's graph, a step and its batch."""
