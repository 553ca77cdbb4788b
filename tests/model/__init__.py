"""Loading and running a model, with transformers as the reference."""
