"""What can be asked of a model once it has parameters."""
