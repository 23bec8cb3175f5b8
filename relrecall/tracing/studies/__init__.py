"""Analyses of many facts."""
