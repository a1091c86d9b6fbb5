"""Parts that several methods are built from. What they learn from text comes from training reports alone."""
