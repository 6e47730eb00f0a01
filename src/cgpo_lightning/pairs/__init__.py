"""Preference pairs: building them in cached stages, reading ready-made ones, and pair files."""
