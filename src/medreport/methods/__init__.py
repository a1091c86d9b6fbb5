"""One file per method, found by its name: adding one changes no other file."""
