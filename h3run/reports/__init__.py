"""Pages and the overlay."""
