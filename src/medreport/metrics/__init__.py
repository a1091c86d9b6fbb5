"""Language, clinical and imbalance scores, with their intervals and tests."""
