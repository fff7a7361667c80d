"""Pictures of an estimate and of its tables, with matplotlib and mpltern."""
