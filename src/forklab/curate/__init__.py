"""Corpus filters: label, fit, audit, apply."""
