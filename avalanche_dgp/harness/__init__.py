"""The experiment bench: configs, runs, sweeps and reports."""
