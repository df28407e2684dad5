"""From a name to a revision, by listing its source. It keeps no state."""
