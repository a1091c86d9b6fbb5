"""The one search that every method decodes with."""
