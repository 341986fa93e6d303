"""Findings, as text for people and as JSON for programs. Nothing here imports torch."""
