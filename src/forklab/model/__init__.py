"""Loading, scoring and sampling a causal language model."""
