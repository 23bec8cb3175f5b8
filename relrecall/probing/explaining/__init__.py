"""A fitted probe, its predictions, and their exact split over heads and tokens."""
