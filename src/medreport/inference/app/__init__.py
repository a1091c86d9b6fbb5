"""`medreport app`: a page for trying a model."""
