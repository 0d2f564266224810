"""The decoding loops and their settings. They know a model only by a Protocol."""
