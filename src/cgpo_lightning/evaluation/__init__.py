"""Accuracy: benchmarks, results files, intervals and comparisons."""
