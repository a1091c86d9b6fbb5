"""Train, compare and serve models that write a medical report from images."""
