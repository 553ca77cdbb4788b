"""Seeded schedules of faults against the real programs."""
