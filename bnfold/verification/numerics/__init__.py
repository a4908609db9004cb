"""How far two versions of one tensor are apart, and how far they may be."""
