"""Fitting a model to whitened rows inside one compiled program: its starts, and the search among them."""
