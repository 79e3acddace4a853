"""Passes that change the graph without lifting anything out of it."""
