"""The architectures, and `load_pretrained`, which chooses among them."""
