"""API keys are strangers to each other, and no secret is printed."""
