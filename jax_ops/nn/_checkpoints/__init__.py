"""The files of transformers and PEFT. They know a model only by its table of names."""
