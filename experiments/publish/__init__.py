"""Carries the committed results into the manual, so that no figure there is typed by hand."""
