"""What a trace has assumed, and the guards that make a result fail where that does not hold."""
