"""Reads the outputs, and what is known of their rows, once."""
