"""From a revision to a snapshot in the cache. Nothing here knows what serves a name."""
