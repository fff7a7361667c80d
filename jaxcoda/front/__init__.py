"""The objects that users hold. Their members hand over to the modules that own the jobs."""
