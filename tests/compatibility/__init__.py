"""What is released stays: each test here runs the code of a release beside today's."""
