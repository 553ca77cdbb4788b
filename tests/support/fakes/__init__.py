"""Stand-ins for engines, workers, models, drivers and the services that lastword calls."""
