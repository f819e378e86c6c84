"""Finds a row's highest elements, and draws from them, without sorting. Both devices run this code."""
