"""The kinds of stage that the training loop runs."""
