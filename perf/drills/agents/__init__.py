"""Real coding agents, through the gateway, while the engines behind it are killed. `__main__.py` runs them."""
