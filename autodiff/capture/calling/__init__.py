"""What happens at a call: following it, standing in for it, or refusing it."""
