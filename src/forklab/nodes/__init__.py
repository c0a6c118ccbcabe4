"""The kinds of node, and how each is computed."""
