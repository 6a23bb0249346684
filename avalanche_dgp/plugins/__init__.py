"""Continual-learning methods. `projection.py` owns the callbacks; each method is one file."""
