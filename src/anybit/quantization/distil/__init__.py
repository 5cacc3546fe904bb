"""Trains a quantized model's scales and tables to match the original's predictions."""
