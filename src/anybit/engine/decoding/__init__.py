"""From logits to the next tokens: sampling, grammars and speculation."""
