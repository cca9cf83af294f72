"""The pycox models, and the training code that they share."""
