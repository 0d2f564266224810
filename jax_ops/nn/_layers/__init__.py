"""What models are built from. Nothing here knows of checkpoints or of generation."""
