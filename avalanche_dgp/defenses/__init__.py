"""Defences: ways to make each task robust while it is learnt."""
