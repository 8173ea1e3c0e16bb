"""Checks inputs and brings them into the one form that the metrics read."""
