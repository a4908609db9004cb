"""What each kind of node does to a change."""
