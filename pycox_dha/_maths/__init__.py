"""The statistics, on NumPy arrays."""
