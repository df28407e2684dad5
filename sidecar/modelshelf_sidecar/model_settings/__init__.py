"""How to load and call one revision. A load and `modelshelf check` both read it from here."""
