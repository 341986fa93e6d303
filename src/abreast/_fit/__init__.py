"""Fitting a step into less memory: its operators are recorded, and run in an order that a search has chosen."""
