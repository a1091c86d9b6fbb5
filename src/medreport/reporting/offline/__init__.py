"""What the report page and the review page share: one HTML file that needs no network."""
