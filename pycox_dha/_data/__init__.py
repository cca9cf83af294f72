"""Checks of what users pass in, and its one validated form."""
