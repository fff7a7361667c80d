"""Labeled geometry: what a table of compositions shows before any model."""
