"""Generated text, and problems with verifiers."""
