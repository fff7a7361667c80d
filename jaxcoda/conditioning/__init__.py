"""From a checked problem to the rows and the model that the solver takes, and its parameters back."""
