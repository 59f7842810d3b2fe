"""Models, their initial weights and their default losses."""
