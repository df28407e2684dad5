"""The sidecar. Nothing in this package is public: programs use its routes, or `modelshelf`."""
