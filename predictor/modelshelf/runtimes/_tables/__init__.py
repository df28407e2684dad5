"""Models that take a table with a row for each example."""
