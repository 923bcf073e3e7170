"""The log-probs of a model's own forward pass in less time and memory, and the check that they are the same."""
