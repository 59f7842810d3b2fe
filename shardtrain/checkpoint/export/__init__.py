"""Weights in the layout that other tools load."""
