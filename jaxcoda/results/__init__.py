"""A `Fit`, and the modules to which its members hand over."""
