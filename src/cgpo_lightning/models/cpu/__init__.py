"""Code that only makes a CPU faster. Each piece computes the same values as the plain version that it replaces."""
