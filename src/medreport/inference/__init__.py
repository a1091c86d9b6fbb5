"""Uses a trained model: reports, scores and explanations for new images."""
