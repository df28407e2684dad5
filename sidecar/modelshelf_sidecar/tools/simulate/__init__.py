"""`modelshelf simulate`: replays a trace of requests, to find how large a cache is needed."""
