"""Token views, figures and reports."""
