"""The sampling variation of an estimate: sandwiches, the delta method and sign flips, on arrays."""
