"""The public calls that fit: one model, groups, batches, paths and comparisons."""
