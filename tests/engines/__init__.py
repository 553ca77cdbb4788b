"""Other engines, fake and real, under `wrap` and behind the gateway."""
