"""Judges. They read stored replies, so a change of judge trains and samples nothing again."""
