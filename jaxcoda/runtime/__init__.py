"""Compiled programs: making them, and keeping them in a process and between processes."""
