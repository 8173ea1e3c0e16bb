"""Names the cause of a gap between sampler and trainer."""
