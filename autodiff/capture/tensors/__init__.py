"""The torch half of capture: turning calls on tensors into IR."""

from autodiff.capture.tensors import copies, metadata, tape

__all__ = ["copies", "metadata", "tape"]  # Importing them fills the table of handlers.
