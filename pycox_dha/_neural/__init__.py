"""The objectives of the neural models, and the estimator's blend of nets."""
