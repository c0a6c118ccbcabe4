"""The kinds of contrast. Each is a weighted sum of scores, and says in words what it found."""
