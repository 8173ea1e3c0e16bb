"""Brings what earlier releases stored into today's form. No other code knows their formats."""
