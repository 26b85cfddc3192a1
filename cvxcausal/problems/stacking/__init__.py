"""Stacking: the mixture of candidate propensity models with the least loss."""
