"""Distributions for the components of a model."""
