"""The Helm chart, with its alerts and its dashboard."""
