"""Relax to Relax passes."""
