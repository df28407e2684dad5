"""Real servers and processes for the tests, and a relay that injects faults."""
