"""Saved models and the cache."""
