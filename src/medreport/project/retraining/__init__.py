"""Scheduled retrains: whether one is due, and whether its model is better."""
