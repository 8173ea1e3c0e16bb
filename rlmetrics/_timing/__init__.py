"""Splits elapsed time among phases, without waiting for the device until it is read."""
