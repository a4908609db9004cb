"""Compare two graphs where they differ, region by region."""
