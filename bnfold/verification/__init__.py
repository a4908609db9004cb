"""Decide whether two models compute the same. Nothing here knows how a fold is made."""
