"""The estimator's model: a log hazard that is a sum of layers, on DHA's clock."""
