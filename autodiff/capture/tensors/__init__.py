"""The torch half of capture: turning calls on tensors into IR."""
