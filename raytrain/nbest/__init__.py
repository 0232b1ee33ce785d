"""Ranking a run's epochs, keeping the best, and averaging them."""
