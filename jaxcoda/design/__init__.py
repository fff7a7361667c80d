"""From a formula and a table to checked arrays, and back. Labels and checks live here, outside `jit`."""
