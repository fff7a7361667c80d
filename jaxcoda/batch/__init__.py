"""Many fits at once, on one device or several."""
