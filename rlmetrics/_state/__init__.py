"""The one value that everything is computed from, and how it merges and travels."""
