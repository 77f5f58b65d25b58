"""Loads a user's own method (a plug-in), and checks it before a search."""
