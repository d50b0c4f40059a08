"""What can be mapped over."""
