"""Hugging Face models, run on a prefix tree.

Shapes in this package: T tokens in a row, K keys, N scored tokens, B sequences, H key heads, G query heads for each
key head, D head size, E hidden size, V vocabulary.
"""
