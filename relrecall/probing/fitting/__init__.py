"""From a support set to a linear classifier. Queries never enter here."""
