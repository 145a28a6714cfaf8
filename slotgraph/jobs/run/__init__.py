"""Training a planned job, and what its folder stores."""
