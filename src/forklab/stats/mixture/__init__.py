"""Scores as functions of the shares of a mix: the fit, its check, the best mix and the mixes to try next."""
