"""How large a cache is needed: recording requests, and replaying them."""
