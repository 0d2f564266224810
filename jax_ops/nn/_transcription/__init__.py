"""Whisper on recordings of any length."""
