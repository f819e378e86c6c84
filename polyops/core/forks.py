"""Hooks around a fork."""

import os
from collections.abc import Callable

# Windows cannot fork, and so lacks the function.
register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **hooks: None)
