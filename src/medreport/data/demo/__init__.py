"""The synthetic `demo` data set: chest phantoms whose reports describe what was drawn."""
