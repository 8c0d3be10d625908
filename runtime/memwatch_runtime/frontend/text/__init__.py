"""Turns text into tokens, and generated tokens back into text."""
