"""One reader per format. Each has `locate`, which recognises it among files, and `read`."""
