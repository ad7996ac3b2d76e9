"""Finding the regions that a pass proposes."""
