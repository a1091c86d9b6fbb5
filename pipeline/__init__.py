"""Prefect flows. They call DVC and medreport, and hold no model logic."""
