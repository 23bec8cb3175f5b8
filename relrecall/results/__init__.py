"""What every result can do, its saved form, and the uncertainty of a mean."""
