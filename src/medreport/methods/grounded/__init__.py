"""Our own method: decide the findings, give each a sentence, and word the rest as the images suggest."""

from medreport.methods.grounded.method import Grounded

__all__ = ["Grounded"]
