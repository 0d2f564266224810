"""transformers' files. They know a model only by its table of names."""
