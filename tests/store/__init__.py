"""Stored responses, with a real Redis."""
