"""The singular value and polar decompositions."""
