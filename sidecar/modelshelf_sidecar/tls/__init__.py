"""TLS for reads. It imports only the standard library, which keeps its helper processes small."""
