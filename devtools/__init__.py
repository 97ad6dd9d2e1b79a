"""The implementation of dev.py, which imports only the standard library."""
