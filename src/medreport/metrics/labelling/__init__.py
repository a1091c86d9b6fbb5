"""The built-in labellers, which read findings out of the text of reports."""
