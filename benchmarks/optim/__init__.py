"""SOAP beside AdamW, on a transformer."""
