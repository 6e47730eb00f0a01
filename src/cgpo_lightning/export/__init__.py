"""A Hugging Face export: its weights, its files, its card, and pushing it."""
