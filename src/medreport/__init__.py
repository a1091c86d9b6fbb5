"""Train, compare and serve models that write a medical report from images.

Nothing heavy is imported until a function is called. See docs/library.md.
"""

from medreport import errors, renamed
from medreport.library.scoring import Scores, compare, label, score
from medreport.library.training import ingest, load, train

__all__ = ["Scores", "__version__", "compare", "errors", "ingest", "label", "load", "score", "train"]
__version__ = "0.1.0"

renamed.install()
