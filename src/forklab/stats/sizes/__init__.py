"""Results at several sizes: the places of the arms at each, and one effect across them."""
