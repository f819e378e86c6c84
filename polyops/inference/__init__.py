"""Validates each op's arguments and describes its problem, from metadata alone. No device matters here."""
