"""Our own method: predict the findings, and write a report that says them and nothing against them."""

from medreport.methods.grounded.method import Grounded

__all__ = ["Grounded"]
