"""`cgpo doctor`: checking a machine before a long job, with random weights and no network."""
