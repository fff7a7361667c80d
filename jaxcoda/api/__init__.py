"""The public calls and their results, which only hand over."""
