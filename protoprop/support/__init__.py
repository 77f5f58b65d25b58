"""Utilities that all other packages use: errors, files, the cache, devices and progress."""
