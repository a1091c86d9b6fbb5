"""The one training loop, and the model folder that it writes."""
