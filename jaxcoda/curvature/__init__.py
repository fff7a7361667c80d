"""Derivatives of a loss in a model's parameters, with the Hessian as an operator."""
