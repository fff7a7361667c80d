"""From a design to an `Estimate`: conditioning, starts, penalties, batches and failures."""
