"""What plugins, defences and metrics all need to know about Avalanche."""
