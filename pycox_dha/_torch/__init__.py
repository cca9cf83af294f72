"""Torch parts that know of no model."""
