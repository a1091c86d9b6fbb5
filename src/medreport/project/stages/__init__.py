"""One module per DVC stage. Each reads its own plan file, and knows nothing of DVC."""
