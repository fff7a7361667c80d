"""The public calls, which hand over to the modules that own the jobs."""
