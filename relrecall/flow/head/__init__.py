"""Where one head attends, and what it writes."""
