"""Training that knows no model and no host: objectives, their batches, and the one loop."""
