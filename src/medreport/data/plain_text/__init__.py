"""Turns exported reports into plain text. `unwrapper.py` is the one step that every reader uses."""
