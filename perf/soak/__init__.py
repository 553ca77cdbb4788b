"""Long runs under one fault after another."""
