"""Pages, figures, tables and cards, all built from records."""
