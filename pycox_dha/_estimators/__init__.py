"""scikit-learn estimators on raw tables, with scikit-survival's conventions."""
