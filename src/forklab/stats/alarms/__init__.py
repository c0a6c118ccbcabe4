"""Checks of a study's training and measurements. Each alarm says what to do about it."""
