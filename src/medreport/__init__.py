"""Train, compare and serve models that write a medical report from images."""

from medreport import renamed

renamed.install()
