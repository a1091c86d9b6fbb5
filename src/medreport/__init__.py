"""Train, compare and serve models that generate a medical report from images.

Nothing heavy is imported until a function is called. docs/library.md lists the public names.
"""

from medreport import errors
from medreport.api import (
    Scores,
    cases,
    compare,
    figure,
    import_model,
    ingest,
    label,
    load,
    score,
    table,
    train,
)

__all__ = [
    "Scores",
    "__version__",
    "cases",
    "compare",
    "errors",
    "figure",
    "import_model",
    "ingest",
    "label",
    "load",
    "score",
    "table",
    "train",
]
__version__ = "0.2.0"
