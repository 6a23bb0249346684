"""Carries the committed results into the manual's marked tables and its figures."""
