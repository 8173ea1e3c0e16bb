"""Turns what the ranks recorded during a step into one row of logs."""
