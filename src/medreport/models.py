"""Opens a trained model, from a folder or from the registry."""
