"""The QR factorization."""
