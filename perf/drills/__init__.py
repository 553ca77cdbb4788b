"""Drills on a Kubernetes cluster."""
