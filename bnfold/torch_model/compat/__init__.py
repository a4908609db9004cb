"""What depends on torch's private names, its version or its global settings."""
