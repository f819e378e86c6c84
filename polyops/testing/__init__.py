"""Checks a backend against a float64 reference. polyops' own suite uses the same check."""

from polyops.testing.parity import check_backend, check_op

__all__ = ["check_backend", "check_op"]
