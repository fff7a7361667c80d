"""The saved file of a fit. Every later release must read it: add keys with a default, and change no meaning."""
