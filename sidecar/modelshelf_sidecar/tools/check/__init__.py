"""`modelshelf check`: what is at a source and what is off, found without fetching weights."""
