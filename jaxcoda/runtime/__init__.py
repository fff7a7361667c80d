"""Compiled programs, rows and their blocks, batches and devices."""
