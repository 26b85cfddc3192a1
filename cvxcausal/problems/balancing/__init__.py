"""Balancing: the weights nearest to base weights whose means meet a target."""
