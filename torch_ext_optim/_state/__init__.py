"""What is stored for a parameter, and every reason to refuse one."""
