"""The calls that fit: one table, a table's groups, arrays in batches, folds and simulations."""
