"""The verbs: options in, library calls out."""
