"""Makes a Hugging Face model faster in one line. docs/transformers.md says what is replaced."""

from polyops.transformers._accelerate import accelerate
from polyops.transformers._explain import explain

__all__ = ["accelerate", "explain"]
