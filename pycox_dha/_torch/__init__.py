"""Inputs as tensors, layers, and torch's global modes."""
