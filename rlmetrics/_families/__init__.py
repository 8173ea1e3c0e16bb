"""One family of keys per file: its settings, fields, per-call maths and values, without state."""
