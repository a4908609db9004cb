"""Run and trace a module without changing it."""
