"""Someone's script, unmodified, on several ranks."""
